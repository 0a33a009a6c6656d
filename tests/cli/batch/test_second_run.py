from pathlib import Path

import pytest

from retinue import ModelFailure

ROWS = "id,text\n1,a\n2,b\n3,c\n"


def test_only_rows_with_no_good_result_are_done_again(batch):
    batch(ROWS, reply=lambda text: ModelFailure("No.") if text == "b" else "first")
    failure = batch.results()[1]
    result = batch(ROWS)
    assert (result.exit_code, batch.asked) == (0, ["b"])
    assert batch.column("response") == ["first", "B", "first"]
    assert batch.results(".old") == [failure]
    before = batch.out.read_bytes()
    assert "Nothing to do" in batch(ROWS).stderr
    assert (batch.asked, batch.out.read_bytes()) == ([], before)


def test_results_follow_rows_that_move_and_leave_those_that_change(batch):
    batch(ROWS)
    result = batch("id,text\n0,new\n30,c\n2,changed\n1,a\n")
    assert batch.asked == ["changed", "new"]
    assert batch.column("response") == ["NEW", "C", "CHANGED", "A"]
    assert batch.column("row") == [1, 2, 3, 4]
    assert batch.results()[1]["input"] == {"id": "30", "text": "c"}
    assert batch.column("response", ".old") == ["B"]
    assert "Moved 1 outdated result to out.jsonl.old" in result.stderr


def test_rows_with_the_same_prompt_each_keep_their_own_result(batch):
    replies = iter([ModelFailure("No."), "second", "third"])
    batch("text\na\na\na\n", "--concurrency", "1", reply=lambda _: next(replies))
    batch("text\na\na\na\n")
    assert batch.column("response") == ["A", "second", "third"]


def test_another_template_reuses_nothing_and_loses_nothing(batch):
    batch(ROWS)
    first = batch.results()
    batch(ROWS, prompt="x{{text}}")
    assert batch.column("response") == ["XA", "XB", "XC"]
    assert batch.results(".old") == first
    batch.out.write_bytes(batch.out.read_bytes() + Path("out.jsonl.old").read_bytes())
    batch(ROWS)
    assert (batch.asked, batch.results()) == ([], first)


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        ("Be long.", 3),
        ("Be brief.\n    tools: [read_file]", 3),
        ("Be brief.\n    budget: {requests: 9}", 0),
    ],
)
def test_results_depend_on_the_teams_instructions_but_not_its_limits(batch, change, redone):
    batch(ROWS)
    batch.team.write_text(batch.team.read_text().replace("Be brief.", change))
    batch(ROWS)
    assert len(batch.asked) == redone


def test_a_line_of_the_first_release_still_fits(batch):
    batch.out.write_text(
        '{"row":1,"input":{"text":"a"},"ok":true,"response":"kept","usage":{},'
        '"fingerprint":"fca001cb7ecb11de6d5c1a68bd1e8cd8"}\n'
    )
    batch("text\na\n")
    assert batch.column("response") == ["kept"]


@pytest.mark.parametrize("whole_lines", [0, 2])
@pytest.mark.parametrize("length", [1, 8, 60, -2])
def test_a_torn_last_line_is_done_again(batch, whole_lines, length):
    batch(ROWS)
    lines = batch.out.read_bytes().splitlines(keepends=True)
    batch.out.write_bytes(b"".join(lines[:whole_lines]) + lines[whole_lines][:length])
    assert batch(ROWS).exit_code == 0
    assert batch.asked == ["a", "b", "c"][whole_lines:]
    assert batch.column("response") == ["A", "B", "C"]
    assert Path("out.jsonl.old").read_bytes() == lines[whole_lines][:length] + b"\n"


def test_results_may_be_edited_and_saved_by_an_editor(batch):
    batch(ROWS)
    text = batch.out.read_text().replace('"A"', '"mine","checked":true').replace("\n", "\r\n\r\n")
    batch.out.write_bytes(text.rstrip().encode("utf-8-sig"))
    batch.out.chmod(0o600)
    batch(ROWS)
    assert (batch.asked, batch.column("checked")) == ([], [True, None, None])
    assert batch.out.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("out", ["rows.csv", "team.yaml", "data.jsonl", "no/folder", "-"])
def test_a_file_that_is_not_results_is_left_alone(batch, out):
    Path("data.jsonl").write_text('{"row":1,"mine":true}\n')
    Path("rows.csv").write_text(ROWS)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert (batch(ROWS, "--out", out).exit_code, batch.asked) == (2, [])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_results_of_one_function_are_not_reused_for_another(batch, retinue):
    batch.team.with_name("makers.py").write_text("from tests.cli.crew import solo, solo as other")
    batch.team.with_name("rows.csv").write_text("text\na\n")
    options = "rows.csv", "--prompt", "{{text}}", "--out", "out.jsonl"
    for name, told in [("solo", "1 done"), ("solo", "Nothing to do"), ("other", "1 done")]:
        assert told in retinue("batch", f"makers:{name}", *options).stderr
