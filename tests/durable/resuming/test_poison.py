"""Turns that keep killing their workers."""

import sys
from functools import partial

import pytest
import trio

from retinue import Agent, ApprovalRequested, Hooks, TurnEnded, tool
from retinue.durable.residents import Residents
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel, call
from tests.agents.kit import counts, echo, guarded, lead_of, requests, results, scripted
from tests.durable.kit import events_of, raises_code, running_here, until
from tests.durable.resuming.kit import Site, Stall, is_unknown, stored


async def lose_workers(site, agent, stall, count):
    """End that many workers, each in a call of `stall`, and return the handle's id."""
    handle_id = await site.begin(agent, stall.reached)
    for times in range(2, count + 1):
        async with site.worker(agent):
            await stall.reached(times=times)
    return handle_id


@pytest.mark.parametrize("idempotent", [True, False])
async def test_a_turn_fails_after_three_resumes_without_progress(crashes, idempotent):
    stall = Stall(times=4, idempotent=idempotent)
    model = ScriptedModel(lambda r: "fine" if r.messages[-1].text == "next" else call("stall"))
    agent = Agent(model, tools=[stall.tool])
    handle_id = await lose_workers(crashes, agent, stall, 4)
    async with crashes.worker(agent) as s:
        with raises_code("RESUME_LIMIT"):
            await (handle := await s.handle(handle_id)).result()
        assert counts(handle.usage) == requests(1 if idempotent else 4)
        ended = TurnEnded(("agent/1",), None, handle_id, "failed", handle.usage)
        assert (await events_of(handle))[-1] == ended
        assert (await s.address("agent", "1").ask("next")).unwrap() == "fine"
    assert len(stall.call_ids) == 4
    assert is_unknown(results(await crashes.history())[-1])


async def test_so_does_one_whose_history_kills_the_workers_that_read_it(crashes, monkeypatch):
    stall = Stall()
    agent = scripted(call("stall"), "done", tools=[stall.tool])
    handle_id = await crashes.begin(agent, stall.reached)
    load, reading = Residents.load, trio.Semaphore(0)

    async def load_until_killed(residents, claimed):
        crashes.after_crash = (killed := trio.Event()).set
        reading.release()
        await killed.wait()
        return await load(residents, claimed)

    with monkeypatch.context() as patch:
        patch.setattr(Residents, "load", load_until_killed)
        for _ in range(4):
            async with crashes.worker(agent):
                await reading.acquire()
        with raises_code("RESUME_LIMIT"):
            await crashes.finish(agent, handle_id)
    async with crashes.worker(agent) as s:
        assert (await s.address("agent", "1").ask("next")).unwrap() == "done"
    assert is_unknown(results(await crashes.history())[0])


async def test_progress_starts_the_count_anew(crashes):
    stall = Stall(times=6)
    agent = scripted(*[call(echo), call("stall")] * 6, "done", tools=[echo, stall.tool])
    assert (await crashes.finish(agent, await lose_workers(crashes, agent, stall, 6))).ok


async def test_a_shutdown_is_no_crash(durable):
    site, stall = Site(durable), Stall(times=6, idempotent=True)
    agent = scripted(call("stall"), "done", tools=[stall.tool])
    assert (await site.finish(agent, await lose_workers(site, agent, stall, 6))).ok


def only_waits(s):
    worker = hosting_of(s).worker
    kind = worker.kinds["agent"]
    return running_here(s) and worker.scheduler.free_for(kind) == kind.max_running


async def test_a_crash_while_it_waits_for_a_person_is_not_its_fault(crashes):
    agent = scripted(call("pay"), "done", tools=[guarded([])], hooks=Hooks(approve="defer"))
    handle_id = await crashes.begin(agent, stored(ApprovalRequested))
    for _ in range(5):
        async with crashes.worker(agent) as s:
            await until(partial(only_waits, s))
    async with crashes.worker(agent) as s:
        [request] = await s.approvals()
        await s.decide(request.id, True)
        assert (await (await s.handle(handle_id)).result()).ok


async def test_suspects_run_alone_and_the_rest_wait_their_turn(crashes):
    stall, at_work, company = Stall(times=6, idempotent=True), set(), []

    @tool(name="stall", idempotent=True)
    async def work() -> str:
        at_work.add(task := trio.lowlevel.current_task())
        await trio.sleep(0.05)
        company.append(len(at_work))
        at_work.remove(task)
        return "finished"

    for times in (2, 4, 6):
        async with crashes.worker(scripted(call("stall"), tools=[stall.tool])) as s:
            for id in "12":
                s.address("agent", id).send("go", key="k")
            await stall.reached(times=times)
    async with crashes.worker(scripted(call("stall"), "done", tools=[work])) as s:
        for handle in [s.address("agent", id).send("go", key="k") for id in "123"]:
            assert (await handle.result()).ok
    assert company == [1, 1, 1]


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_tool_that_exits_counts_as_killing_its_worker(durable, depth):
    @tool(idempotent=True)
    async def leave() -> str:
        sys.exit(3)

    site, agent = Site(durable), scripted(call(leave), name="child", tools=[leave])
    agent = lead_of(agent) if depth else agent

    async def work():
        async with site.worker(agent) as s:
            await s.address("agent", "1").send("go", key="k").result()

    for _ in range(4):
        with pytest.raises(SystemExit):
            await work()
    with raises_code("RESUME_LIMIT"):
        await work()
