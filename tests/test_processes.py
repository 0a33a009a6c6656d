import os
import signal
import sys

import pytest
import trio
import trio.testing

from retinue import processes
from retinue.processes import Child, LineReader, StopPolicy
from tests.claude_code.real import running_in
from tests.support.needs import posix_only
from tests.test_windows import Lesser

pytestmark = posix_only("a shell and process groups")


async def started(script, folder, **policy):
    """A shell that has run its script as far as the first `echo`."""
    policy = StopPolicy(**{"grace": 30} | policy)
    child = await Child.start(["/bin/sh", "-c", script], policy, cwd=folder, env=os.environ)
    await child.stdout.receive_some()
    return child


async def test_finish_lets_a_child_exit_by_itself(tmp_path):
    async with await started("echo; cat; sleep 0.1; exit 7", tmp_path) as child:
        await child.stdin.aclose()
        await child.finish()
    assert child.exit_code == 7


@pytest.mark.parametrize(("kill_on_cancel", "code"), [(False, 3), (True, -9)])
async def test_the_policy_says_whether_a_cancel_leaves_time_to_clean_up(
    tmp_path, kill_on_cancel, code
):
    script = "trap 'sleep 2; exit 3' TERM; echo; while :; do sleep 0.1; done"
    async with await started(script, tmp_path, kill_on_cancel=kill_on_cancel) as child:
        with trio.move_on_after(0) as scope:
            await child.finish()
    assert (scope.cancelled_caught, child.exit_code) == (True, code)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux for the keeper")
async def test_a_keeper_ends_what_has_left_the_session_with_or_without_the_child(tmp_path):
    script = "while :; do setsid sh -c 'echo; exec sleep 100' & read line; done"
    async with await started(script, tmp_path, keeper=True) as child:
        before = running_in(tmp_path)
        await child.stop_detached()
        assert (len(before), len(running_in(tmp_path)), child.exit_code) == (3, 2, None)
        await child.stdin.send_all(b"again\n")
        await child.stdout.receive_some()
        await child.stop()
    assert running_in(tmp_path) == {}


@pytest.mark.parametrize("has_taskkill", [True, False])
async def test_on_windows_the_tree_is_killed_and_failing_that_the_child(
    tmp_path, monkeypatch, has_taskkill
):
    if has_taskkill:
        (tmp_path / "System32").mkdir()
        taskkill = tmp_path / "System32" / "taskkill.exe"
        taskkill.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/asked"\n')
        taskkill.chmod(0o755)
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    monkeypatch.setattr(processes, "sys", Lesser(sys, platform="win32"))
    async with await started("echo $$ > pid; echo; exec sleep 100", tmp_path) as child:
        await child.stop()
    assert child.exit_code == -signal.SIGKILL
    if has_taskkill:
        assert (tmp_path / "asked").read_text() == f"/F /T /PID {(tmp_path / 'pid').read_text()}"


def reader(*chunks, max_bytes=4):
    stream, left = trio.testing.MemoryReceiveStream(), list(chunks)

    async def supply():
        stream.put_data(left.pop(0)) if left else stream.put_eof()

    stream.receive_some_hook = supply
    return LineReader(stream, max_bytes)


async def test_lines_are_whole_however_the_bytes_arrive():
    lines = reader(b"a", b"bcd\n\ne", b"f\ncut")
    assert [await lines.receive() for _ in range(4)] == [b"abcd", b"", b"ef", None]


@pytest.mark.parametrize("chunks", [(b"ok\nabc", b"de\n"), (b"ok\nabcde",)])
async def test_a_line_past_the_limit_raises_after_the_lines_before_it(chunks):
    lines = reader(*chunks)
    assert await lines.receive() == b"ok"
    with pytest.raises(ValueError, match="over"):
        await lines.receive()
