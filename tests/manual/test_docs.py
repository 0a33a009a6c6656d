"""Every Python block in the README and docs runs, and every relative link leads somewhere.

A page's blocks run in order, in one module. A `text` block right after one is what it prints. A
block that names a real model has a comment on the line above, which lists the replies that a
scripted model gives in its place:

    <!-- script: call("get_weather", city="Oslo"), "It is raining." -->
"""

import re
import socket
import sys
from pathlib import Path
from types import ModuleType

import pytest
from opentelemetry import trace
from opentelemetry.util._once import Once

from retinue.testing import ScriptedModel, call, override

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

BLOCK = re.compile(
    r"(?:^<!-- script: (?P<script>[^\n]*) -->\n+)?"
    r"^```python\n(?P<code>.*?)^```$"
    r"(?:\n+```text\n(?P<printed>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)
CODE = re.compile(r"```.*?```", re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?![a-z]+:)([^)#]*)#?([^)]*)\)")


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture
def database(page, request, monkeypatch):
    if 'os.environ["DATABASE_URL"]' in read(page):
        monkeypatch.setenv("DATABASE_URL", request.getfixturevalue("safe_postgres_url"))


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_, **__):
        pytest.fail("A block reached for the network. Give it a <!-- script: ... --> comment.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@each_of([page for page in PAGES if "```python" in read(page)])
def test_the_code_runs_and_prints_what_the_page_shows(
    page, database, offline, monkeypatch, tmp_path, capsys
):
    text = read(page)
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "A block is indented or not closed."
    module = ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    # A process can set its tracer provider only once, and a page's must not outlast its test.
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())
    for block in blocks:
        lines_above = text.count("\n", 0, block.start("code"))
        code = compile("\n" * lines_above + block["code"], page, "exec")
        model = block["script"] and ScriptedModel(eval(f"[{block['script']}]", {"call": call}))
        with override(model):
            exec(code, vars(module))
        printed = capsys.readouterr().out
        if block["printed"] is not None:
            assert printed == block["printed"], f"{page.name}, line {lines_above}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", read(page)), re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return [
        f"{slug}-{repeats}" if (repeats := slugs[:index].count(slug)) else slug
        for index, slug in enumerate(slugs)
    ]


@each_of(PAGES)
def test_relative_links_resolve(page):
    for path, anchor in RELATIVE_LINK.findall(CODE.sub("", read(page))):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name} links to {path}"
        assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read(PAGES[0])] == []
