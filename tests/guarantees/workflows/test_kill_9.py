"""`kill -9` before and after every write of one run, which a deploy then finishes (G7)."""

from collections import Counter
from contextlib import suppress
from itertools import product

import anyio
import pytest

from retinue import ActionError, Agent, Flow, Hooks, StepCompleted, Supervisor, Workflow, tool
from retinue.testing import ScriptedModel, call
from tests.durable.conftest import valkey  # noqa: F401
from tests.durable.kit import events_of
from tests.durable.resuming.shop import decide_all
from tests.durable.resuming.test_every_write import (
    IS_FULL,
    kill_everywhere,
    new_store,  # noqa: F401
    resume_all,
)
from tests.guarantees.waiting.audit import only
from tests.guarantees.workflows.audit import check_events
from tests.support.needs import posix_only

pytestmark = posix_only("forks and signals")

EFFECTS = {"reserve", "a", "b", "pay", "ship", "release"}


def host(s, log, is_deployed):
    async def do(what: str, version: bool = False) -> str:
        with log.open("a") as file:
            print(what, file=file)
        if what == "ship":
            raise ConnectionError
        return what

    async def once(flow, what):
        try:
            return await flow.run(what, do, what, is_deployed)
        except ActionError as error:
            return error.code

    def reply(request):
        return "Paid." if request.messages[-1].results else call("do", what="pay")

    async def inner(flow: Flow) -> str:
        clerk = Agent(ScriptedModel(reply), tools=[tool(do, approval=True)])
        return (await flow.ask("clerk", clerk, "Pay.")).unwrap()

    async def order(flow: Flow) -> dict[str, str]:
        ends = {"new": await once(flow, "new")} if is_deployed else {}
        ends["reserve"] = await once(flow, "reserve")
        try:
            ends["a"], ends["b"] = await flow.map("each", once, ["a", "b"])
            assert await flow.wait("manager", int) == 7
            (await flow.ask("pay", s.address("inner", "1"), None)).unwrap()
            with suppress(TimeoutError):
                await flow.wait("manager again", signal="manager", timeout=0.01)
                ends["twice"] = "The signal came twice."
            ends["ship"] = await once(flow, "ship")
        finally:
            ends["release"] = await once(flow, "release")
        return ends

    s.host("order", lambda id: Workflow(order))
    s.host("inner", lambda id: Workflow(inner, hooks=Hooks(approve="defer")))


async def serve(s, log, is_deployed=False):
    handle = (address := s.address("order", "1")).send(None, key="order")
    await address.signal("manager", 7, key="once")
    host(s, log, is_deployed)
    async with anyio.create_task_group() as group:
        group.start_soon(decide_all, s)
        await handle.result()
        group.cancel_scope.cancel()
    return handle


async def resume(url, log):
    """Finish the run with new code, check it, and return the calls whose outcome is unknown."""
    with anyio.fail_after(60):
        async with Supervisor(store=url) as s:
            handle = await serve(s, log, is_deployed=True)
            result, events = await handle.result(), await events_of(handle)
            assert await s.approvals() == []
    check_events(events)
    assert result.usage.requests == sum(e.usage.requests for e in only(StepCompleted, events)) == 2
    ends, runs = result.unwrap(), Counter(log.read_text().split())
    assert set(runs.values()) == {1} and ends.keys() - {"new"} == EFFECTS - {"pay"}
    unknown = {what for what, end in ends.items() if end == "OUTCOME_UNKNOWN"}
    for what in ends.keys() - unknown:
        assert (ends[what], runs[what]) == ("ACTION_FAILED" if what == "ship" else what, 1)
    return unknown


@pytest.mark.skipif(not IS_FULL, reason="Set RETINUE_CHAOS=full.")
@pytest.mark.parametrize(
    ("new_store", "host_loop"),
    list(product(["sqlite", "valkey", "postgres"], ["trio", "asyncio"])),
    indirect=["new_store"],
)
def test_a_run_survives_a_kill_at_every_write(new_store, tmp_path, host_loop):  # noqa: F811
    killed = kill_everywhere(serve, new_store, tmp_path, host_loop)
    print(len(killed), "kills")
    assert set().union(*resume_all(resume, killed, host_loop)) == EFFECTS - {"pay"}
