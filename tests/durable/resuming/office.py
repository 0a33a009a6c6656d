"""One delayed send that waits in every way, and what must hold of it after a kill.

An approval is edited, a result comes early, a subagent's comes when it is parked, and a peer's
deadline passes. A steer then interrupts a subagent that waits, the model fails, and a user retries.
"""

import time
from collections import Counter

import anyio

from retinue import (
    Agent,
    Allow,
    ApprovalDecided,
    ApprovalRequested,
    Hooks,
    Later,
    ModelFailure,
    StepCompleted,
    Supervisor,
    ToolContext,
    ToolFinished,
    ToolStarted,
    ToolWaiting,
    TurnEnded,
    TurnStarted,
    peer,
    tool,
)
from retinue.actors.loops import either_loop
from retinue.durable import runner, worker
from retinue.stores.ops import Fire
from retinue.supervisor import hosting_of
from retinue.testing import ScriptedModel, call
from tests.agents.kit import assert_sound, delegate
from tests.chaos.log import Log
from tests.durable.kit import events_of, running_here
from tests.durable.resuming.kit import is_unknown

DELAY = DEADLINE = 0.03


def host(s, log):
    async def sign(ctx: ToolContext, what: str) -> Later:
        log.note("ran", what, time.time())
        if what == "early" and await s.resolve(ctx.call_id, what):
            log.note("won", what)
        return Later(what, timeout=DEADLINE if what == "late" else None)

    @tool(idempotent=True)
    async def linger() -> Later:
        return Later("never")

    @tool(approval=True)
    async def pay(what: str) -> str:
        log.note("ran", what)
        return what

    def assist(request):
        last = request.messages[-1]
        if last.results and "within" in last.results[0].content:
            log.note("expired", "late", time.time())
        if last.results:
            return "Signed."
        return call("linger") if last.text == "never" else call("sign", what=last.text)

    def lead(request):
        log.note("request", "", time.time())
        if request.messages[-1].text == "Never mind.":
            return (
                "Done." if log.lines("retrying") else ModelFailure("No.", "permission_error", 403)
            )
        return [
            [call("pay", what="much"), call("sign", what="early"), call("clerk", task="deep")],
            [call("far", task="late"), call("far", task="afar")],
            [call("clerk", task="never")],
        ][sum(message.role == "assistant" for message in request.messages)]

    def clerk(id=None):
        return Agent(ScriptedModel(assist), name="clerk", tools=[sign, linger])

    tools = [pay, sign, delegate(clerk()), peer(s.address("far", "1"), description="Ask.")]
    s.host("far", clerk)
    s.host("office", lambda id: Agent(ScriptedModel(lead), tools=tools, hooks=Hooks("defer")))


async def answer_all(s, log):
    """People answer only a turn that has been parked."""
    office = s.address("office", "1")
    while True:
        await anyio.sleep(0.003)
        if running_here(s):
            continue
        for request in await s.approvals():
            if await s.decide(request.id, Allow({"what": "less"}), by="ana"):
                log.note("won", "less")
        for each in await s.waiting():
            if each.info == "never" and len(await office.turns()) == 1:
                await office.steer("Never mind.", interrupt=True)
            elif each.info in ("deep", "afar") and await s.resolve(each.call_id, each.info):
                log.note("won", each.info)


async def serve(s, path):
    """Run or resume the send, and return its handle and that of its retry."""
    log, office = Log(path), s.address("office", "1")
    log.note("sent", "", time.time())
    handle = office.send("Go.", key="go", delay=DELAY)
    await handle.accepted()
    host(s, log)
    async with anyio.create_task_group() as group:
        group.start_soon(answer_all, s, log)
        assert not (await handle.result()).ok
        group.cancel_scope.cancel()
    log.note("retrying")
    turns = await office.turns()
    again = await (s.handle(turns[1].id) if turns[1:] else s.retry(handle.id))
    assert (await again.result()).unwrap() == "Done."
    return handle, again


async def serve_and_park(s, path):
    """This is for a process of its own."""
    worker._TICK_SECONDS = runner._PARK_SECONDS = 0.004
    await serve(s, path)


async def resume(url, path):
    with anyio.fail_after(60):
        async with Supervisor(store=url) as s:
            handles = await serve(s, path)
            events = [event for handle in handles for event in await events_of(handle)]
            assert_sound(history := await s.address("office", "1").history())
            assert [m.text for m in history if m.role == "user"] == ["Go.", "Never mind."]
            assert await s.waiting() == await s.approvals() == []
            assert {each.state async for each in s.conversations()} == {"idle"}
            assert await either_loop(hosting_of(s).link.do)(Fire()) is None, "a timer is left"
    check_events(events, sum(handle.usage.requests for handle in handles))
    check_effects(events, Log(path))


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def check_events(events, requests):
    counts = Counter(map(type, events))
    assert (counts[StepCompleted], requests) == (11, 12)  # One request has failed.
    assert (counts[TurnStarted], counts[TurnEnded]) == (6, 6)
    assert (counts[ApprovalRequested], counts[ApprovalDecided]) == (1, 1)
    started = Counter(event.call.id for event in only(ToolStarted, events))
    assert started == Counter(event.result.call_id for event in only(ToolFinished, events))
    assert list(started.values()) == [1] * 10
    assert set(Counter(event.call.info for event in only(ToolWaiting, events)).values()) == {1}


def check_effects(events, log):
    runs, won = (Counter(line.turn for line in log.lines(what)) for what in ("ran", "won"))
    assert max((runs | won).values()) == 1 and "much" not in runs
    results = {event.result.call_id: event.result for event in only(ToolFinished, events)}
    for started in only(ToolStarted, events):
        what, result = started.call.arguments.get("what"), results[started.call.id]
        if what and is_unknown(result):
            assert what not in won or what == "less", f"the result for {what} was lost"
        elif what:
            assert ("no result came" if what == "late" else what) in result.content
            assert runs[what] == 1
        elif started.call.name == "linger":
            assert "had not come" in result.content
    assert log.lines("request")[0].detail >= log.lines("sent")[0].detail + DELAY
    for expired in log.lines("expired"):
        [ran] = [line for line in log.lines("ran") if line.turn == "late"]
        assert expired.detail >= ran.detail + DEADLINE
