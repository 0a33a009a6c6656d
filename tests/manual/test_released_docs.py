"""The Python examples in the first release's README and docs still run, and print what they show.

A page's blocks build on one another, so each page runs whole.
"""

import pytest

from tests.manual import test_docs
from tests.manual.test_docs import offline  # noqa: F401
from tests.support.release import released, released_pages

# The page that is left out prints the tables of format 1, which it tells programs not to read.
PAGES = [page for page in released_pages("```python") if page != "docs/stored-format.md"]


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    folder = released(tmp_path_factory.mktemp("manual"), "README.md", "docs")
    # One example prints an error that lists a budget's keys, of which there are now more.
    page, keys = folder / "docs/team-files.md", "Choose from: requests, tokens, tool_calls, usd"
    page.write_text(page.read_text("utf-8").replace(keys, f"{keys}, name, period"), "utf-8")
    return folder


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_still_run(page, manual, monkeypatch, tmp_path, capsys):
    run_page = test_docs.test_the_code_runs_and_prints_what_the_page_shows
    run_page(manual / page, None, None, monkeypatch, tmp_path, capsys)
