"""What the program may write, and how long it may take. A stand-in plays it."""

import pytest
import trio
import trio.testing

from retinue import ProcessError, Supervisor
from retinue.claude_code import ClaudeCode, query
from tests.claude_code.conftest import fake as fake
from tests.claude_code.scripts import END, OPENING, exits, result
from tests.limits.kit import KIB, MIB, let_pass, until

# Sizes are counted as the bytes arrive, so they are exact only to one read from the pipe.
READ = 64 * KIB
HEAD, TAIL = '{"type":"result","subtype":"success","is_error":false,"result":"', '"}'


def frame(size):
    fill = {"raw": "x", "times": size - len(HEAD) - len(TAIL)}
    return [{"raw": HEAD}, fill, {"raw": f"{TAIL}\n"}]


@pytest.mark.memory(640)
async def test_a_frame_may_have_128_mib(fake):
    answer = await query("Hi", **fake([*OPENING, *frame(128 * MIB), END]))
    assert answer.response.count("x") == 128 * MIB - len(HEAD) - len(TAIL)


async def test_a_longer_frame_fails_its_turn_and_the_next_one_works(fake):
    options = fake([*OPENING, *frame(128 * MIB + 2 * READ), END], [*OPENING, result(), END])
    async with Supervisor() as s:
        agent = s.spawn(ClaudeCode(**options))
        with pytest.raises(ProcessError, match="over 128 MiB"):
            await agent.ask("Hi")
        assert (await agent.ask("Hi")).response == "Hi."


@pytest.mark.parametrize("length", [64 * KIB, 64 * KIB + 1])
async def test_an_error_has_the_last_64_kib_of_stderr(fake, length):
    said = "<".ljust(length - 1, "e") + ">"
    with pytest.raises(ProcessError) as caught:
        await query("Hi", **fake([*OPENING, exits(3, said)]))
    assert caught.value.stderr == said[-64 * KIB :]


async def test_the_program_has_60_seconds_to_start(fake, mock_clock, tmp_path):
    async with Supervisor() as s:
        handle = s.spawn(ClaudeCode(**fake([{"sleep": 600}]))).send("Hi")
        await until((tmp_path / "script.started").exists)
        await trio.testing.wait_all_tasks_blocked(0.1)
        await let_pass(mock_clock, 59.9)
        await trio.testing.wait_all_tasks_blocked(0.3)
        assert handle.state == "running"
        await let_pass(mock_clock, 0.2)
        await until(lambda: handle.state != "running")
        with pytest.raises(ProcessError, match="no answer in 60 seconds"):
            await handle.result()
