import json
from hashlib import sha256
from pathlib import Path

import pytest
import trio

from retinue import Agent, ModelFailure, Supervisor
from retinue.testing import ScriptedModel, call, override
from tests.cli.batch.conftest import TEAM
from tests.support.needs import posix_only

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
        ("Be brief.\n    tools: [list_files, {name: read_file, approval: true}]", 3),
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


@posix_only("file modes")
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
        assert told in retinue("batch", f"makers:{name}", *options, real_time=True).stderr


@pytest.fixture
def paying(piped):
    """Run a team that pays once a conversation, and then gives `answer`. It takes real time."""
    Path("team.yaml").write_text(f"{TEAM}    tools: [{__name__}:pay]\n")

    def run(rows, answer, *options):
        def reply(request):
            if any(message.results for message in request.messages):
                return answer() if callable(answer) else answer
            return call("pay", name=request.messages[0].text)

        Path("rows.csv").write_text(rows)
        arguments = "team.yaml", "rows.csv", "--prompt", "{{text}}", "--out", "out.jsonl"
        with override(ScriptedModel(reply)):
            return piped("batch", *arguments, "--model", "chat:any", *options)

    return run


async def pay(name: str) -> str:
    """Pay someone."""
    with Path("ledger").open("a") as ledger:
        ledger.write(name)
    return "Paid."


def paid():
    return "".join(sorted(Path("ledger").read_text()))


def crash():
    raise ZeroDivisionError


@pytest.mark.parametrize("store", [(), ("--store", "sqlite:///rows.db")], ids=["own", "given"])
@pytest.mark.parametrize(
    ("answer", "options"),
    [
        (ModelFailure("No.", "invalid_request_error", 400), ()),
        ("", ()),
        (crash, ()),
        ("Done.", ("--budget", "requests=1")),
    ],
    ids=["failure", "empty", "crash", "budget"],
)
def test_a_row_that_failed_after_a_call_goes_on_without_it(paying, store, answer, options):
    for _ in range(2):
        assert paying(ROWS, answer, *options, *store).exit_code != 0
    assert paying("text\nd\nc\nb\na\n", "Done.", *store).exit_code == 0
    assert (paid(), Path("out.jsonl").read_text().count('"response":"Done."')) == ("abcd", 4)
    assert not Path("out.jsonl.unfinished").exists()


def test_rows_with_the_same_prompt_each_make_their_own_call(paying):
    paying("text\nb\na\n", "")
    assert paying("text\na\nc\na\n", "Done.").exit_code == 0
    assert paid() == "aabc"
    paying("text\ne\ne\n", "")
    assert paying("text\nf\ne\ne\ne\n", "Done.").exit_code == 0
    assert paid() == "aabceeef"


def test_a_run_that_ended_for_its_quota_finishes_once_there_is_some(paying):
    rows = "text\n" + "\n".join("abcdefghijklmnopqrst")
    assert "no quota" in paying(rows, ModelFailure("Pay.", "insufficient_quota", 429)).stderr
    assert (paying(rows, "Done.").exit_code, paid()) == (0, "abcdefghijklmnopqrst")


def test_nothing_is_kept_for_a_row_that_failed_before_any_call(paying):
    assert paying(ROWS, "Done.", "--budget", "requests=2", "--concurrency", "1").exit_code == 3
    assert not Path("out.jsonl.unfinished").exists()


@pytest.mark.parametrize("is_given_first", [False, True])
def test_unfinished_rows_are_not_started_again_in_another_store(paying, is_given_first):
    given = ("--store", "sqlite:///rows.db")
    first, second = (given, ()) if is_given_first else ((), given)
    paying(ROWS, "", *first)
    result = paying(ROWS, "Done.", *second)
    assert (result.exit_code, "in another store" in result.stderr, paid()) == (2, True, "abc")


def test_a_row_that_the_first_release_left_in_a_store_is_rejoined(folder, paying):
    """That release kept no folder, so the row is found by its conversation's id and its key."""
    store = "sqlite:///rows.db"
    paying("text\na\n", "Done.")
    fingerprint = json.loads(Path("out.jsonl").read_text())["fingerprint"]
    Path("out.jsonl").unlink()
    batch = sha256(bytes(folder / "out.jsonl")).hexdigest()[:8]

    async def first_release():
        async with Supervisor(store=store) as s:
            s.host("clerk", lambda id: Agent(ScriptedModel(["Paid before."])))
            await s.address("clerk", f"row-1-{batch}{fingerprint[:16]}").ask("a", key="row")

    trio.run(first_release)
    assert paying("text\na\n", "Done.", "--store", store).exit_code == 0
    assert (paid(), json.loads(Path("out.jsonl").read_text())["response"]) == ("a", "Paid before.")


def test_unfinished_rows_do_not_go_on_in_another_folder(paying, piped, folder, monkeypatch):
    team = folder / "team.yaml"
    team.write_text(team.read_text().replace(":pay]", ":pay, read_file]"))
    paying(ROWS, "")
    (folder / "other").mkdir()
    monkeypatch.chdir("other")
    options = "--prompt", "{{text}}", "--out", "../out.jsonl", "--model", "chat:any"
    with override(ScriptedModel([])):
        result = piped("batch", str(team), "../rows.csv", *options)
    assert (result.exit_code, f"in {folder.resolve()}. Run" in result.stderr) == (2, True)
    monkeypatch.chdir(folder)
    assert (paying(ROWS, "Done.").exit_code, paid()) == (0, "abc")
