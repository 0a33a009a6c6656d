"""The page of guarantees gives its tests as links, which a rename must not leave behind."""

import ast
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "guarantees.md").read_text(encoding="utf-8")
NAMED_TEST = re.compile(r"\[`(test_\w+)`\]\(([^)]+)\)")


def functions_in(path):
    module = ast.parse((DOCS / path).read_bytes())
    return [n.name for n in module.body if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)]


def test_every_named_test_is_in_the_file_that_it_links_to():
    named = NAMED_TEST.findall(PAGE)
    assert len(named) == PAGE.count("`test_"), "A test is named without a link."
    assert [name for name, path in named if name not in functions_in(path)] == []


def test_each_guarantee_names_a_test():
    sections = PAGE.split("\n## ")
    proven = [section[:2] for section in sections[1:] if NAMED_TEST.search(section)]
    assert proven == [f"G{number}" for number in range(1, 8)]


def test_each_test_of_g1_to_g6_runs_under_asyncio_too():
    twins = functions_in("../tests/guarantees/test_asyncio_twins.py")
    both = r"@(on_both_hosts|each_host|on_virtual_loop)\n(@.*\n)*(async )?def "
    only_trio = [
        name
        for name, path in NAMED_TEST.findall(PAGE[PAGE.index("## G1") : PAGE.index("## G7")])
        if name not in twins and not re.search(both + name, (DOCS / path).read_text("utf-8"))
    ]
    assert only_trio == ["test_an_invalid_history_is_refused_with_its_fault"]  # It has no loop.
