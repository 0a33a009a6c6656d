"""The errors page lists exactly the codes that the source has."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

IN_SOURCE = re.compile(r'\bcode(?:: str)? ?= ?"([A-Z_]+)"')
IN_TABLE = re.compile(r"(?<=\| )`([A-Z_]+)`(?= \|)")


def test_the_errors_page_lists_every_code_and_no_other():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    page = (ROOT / "docs" / "errors.md").read_text("utf-8")
    # The base class's default is in the page's first paragraph.
    assert {"RETINUE_ERROR", *IN_TABLE.findall(page)} == set(IN_SOURCE.findall(source))
