"""A turn that kills its workers, and a cycle of waits between two processes."""

import pytest
import trio

from retinue import RetinueError, Supervisor
from tests.chaos.fleet import fleet_of


@pytest.mark.parametrize("bomb", ["explode", "explode_again"])
async def test_a_tool_that_kills_its_worker_fails_only_its_own_turn(url, log, bomb):
    """The model repeats the first tool, and the worker the second, which is idempotent."""
    url += "?lease=1"
    with trio.fail_after(180):
        async with Supervisor(store=url) as s:
            guilty = s.address("minefield", "guilty")
            doomed, following = guilty.send(bomb), guilty.send("stand_by")
            bystanders = [s.address("minefield", id).send("stand_by") for id in "ab"]
            async with fleet_of(url, log, "minefield"):
                with pytest.raises(RetinueError) as raised:
                    await doomed.result()
                answers = [(await h.result()).unwrap() for h in (*bystanders, following)]
    assert (raised.value.code, doomed.state, answers) == ("RESUME_LIMIT", "failed", ["safe"] * 3)
    # The first run and two resumes take the bystanders along. The third resume is alone.
    assert [log.in_flight(line.pid) for line in log.lines("died")] == [{"a", "b"}] * 3 + [set()]


async def test_two_addresses_that_ask_each_other_raise_and_name_the_cycle(url, log):
    with trio.fail_after(180):
        async with fleet_of(url, log, "left", "right"), Supervisor(store=url) as s:
            others = {"left": "right", "right": "left"}
            handles = {kind: s.address(kind, "1").send(other) for kind, other in others.items()}
            answers = {kind: (await handle.result()).unwrap() for kind, handle in handles.items()}
    (line,) = log.lines("deadlock")
    closer, other, (cycle, message) = line.turn, others[line.turn], line.detail
    assert cycle == [f"{closer}/1", f"{other}/1"] and all(name in message for name in cycle)
    assert answers == {closer: "deadlock", other: f"hello from {closer}"}
    assert len({line.pid for line in log.lines("calling")}) == 2
