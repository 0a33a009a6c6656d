"""What must hold once a program has been played: Retinue's account against the play's own."""

import re
from collections import Counter
from itertools import pairwise

from retinue import (
    AgentAbortError,
    ApprovalDecided,
    ApprovalRequested,
    RetinueError,
    StepCompleted,
    ToolFatalError,
    ToolFinished,
    ToolStarted,
    ToolWaiting,
    TurnEnded,
    TurnStarted,
)
from retinue.actors.loops import either_loop
from retinue.stores.ops import Fire
from retinue.supervisor import hosting_of
from tests.agents.kit import assert_sound
from tests.durable.kit import events_of
from tests.guarantees.waiting import plans as p


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


async def audit(play):
    counts = play.site.counts
    is_rough = bool(counts["kill"] or counts["outage"] or play.unit != 1)  # Writes may be lost.
    assert is_rough or not counts["crash"], "a turn was taken for crashed"
    events = []
    for number, handles in play.handles.items():
        own = [await check_handle(play, handle) for handle in handles]
        events += [event for each in own for event in each]
        check_usage(play, play.plans[number], sum(h.usage.requests for h in handles), is_rough)
    results = {event.result.call_id: event.result for event in only(ToolFinished, events)}
    for started in only(ToolStarted, events):
        plan = play.plans.get(started.call.arguments.get("number"))
        result = results[started.call.id]
        if isinstance(plan, p.Sign):
            check_result(play, plan, result, events, is_rough)
        for ended in only(TurnEnded, events):
            if ended.parent_call_id == started.call.id:
                below = play.plans[int(started.call.arguments["task"].split()[1])]
                check_usage(play, below, ended.usage.requests, is_rough)
        if "DeadlockError" in result.content:
            check_cycle(play, result.content)
        if isinstance(plan, p.Sign | p.Pay) and re.search("within .* seconds", result.content):
            check_not_early(play, plan.number, result.call_id, p.TIMEOUT)
    for plan in play.plans.values():
        check_attempts(play.attempts[getattr(plan, "number", 0)])
        if isinstance(plan, p.Pay):
            check_decision(play, plan, events)
        elif isinstance(plan, p.Work):
            assert len(play.runs[plan.number]) <= 1, f"G7: {plan} ran twice"
    for send in play.program.sends:
        if {send.turn.number} <= play.began_at.keys() & play.ended_at.keys():
            check_not_early(play, send.turn.number, send.turn.number, send.delay)
    if play.program.is_calm and not counts["crash"] and not counts["DeadlockError"]:
        assert not play.cancelled, "a running call was cancelled"
    await check_what_is_left(play, results)


async def check_handle(play, handle):
    """Returns its events, in which each thing happens once and each start has its end."""
    try:
        await handle.result()
    except (AgentAbortError, ToolFatalError):
        assert not play.program.is_calm, "a turn was ended for no reason"
    except RetinueError as error:
        raise AssertionError(f"A turn failed with {error.code}") from error
    events = await events_of(handle)
    starts = Counter(event.call.id for event in only(ToolStarted, events))
    assert starts == Counter(event.result.call_id for event in only(ToolFinished, events))
    begun = Counter(event.turn_id for event in only(TurnStarted, events))
    assert begun == Counter(event.turn_id for event in only(TurnEnded, events))
    waits = Counter(event.call.call_id for event in only(ToolWaiting, events))
    asked = Counter(event.request.id for event in only(ApprovalRequested, events))
    decided = Counter(event.request.id for event in only(ApprovalDecided, events))
    assert decided <= asked
    for counter in (starts, begun, waits, asked):
        assert set(counter.values()) <= {1}, f"an event is stored twice: {counter}"
    assert handle.usage.requests >= len(only(StepCompleted, events)), "G5: usage was lost"
    return events


def check_usage(play, turn, counted, is_rough):
    family = [each for each in (turn, *turn.calls()) if isinstance(each, p.Turn)]
    made = sum(play.requests[each.number] for each in family)
    assert counted <= made + play.requests["steered"], "G5: usage was counted twice"
    assert counted >= made or is_rough, "G5: usage was lost"


def winners(attempts):
    """An early result of the wrong shape is taken, and dropped once the shape is known."""
    return [each for each in attempts if each.won and each.kind != "misshapen"]


def check_attempts(attempts):
    won = winners(attempts)
    assert len(won) <= 1, f"two answers won: {attempts}"
    if won and not any(each.won for each in attempts if each is not won[0]):
        refused = [each for each in attempts if each.won is False and each.ended < won[0].began]
        assert not refused, f"an answer was refused, though the call still waited: {attempts}"


def check_result(play, plan, result, events, is_rough):
    won = [each.value for each in winners(play.attempts[plan.number])]
    has_waited = any(each.call.call_id == result.call_id for each in only(ToolWaiting, events))
    if (has_waited and won) or re.match(r"answer|\[", result.content):
        assert [result.content] == won, f"{plan} has {result}, and {won} won"
    runs = play.runs[plan.number]
    assert len(runs) <= 1 or plan.is_idempotent, f"G7: {plan} ran twice"
    assert "returned" not in runs[:-1] or is_rough, f"{plan} ran again after Later"


def check_decision(play, plan, events):
    won = winners(play.attempts[plan.number])
    told = [
        e for e in only(ApprovalDecided, events) if e.request.arguments["number"] == plan.number
    ]
    assert [each.by for each in told if each.by] == [each.value for each in won], f"{plan}: {told}"
    allowed = [{"allow": "the payee", "edit": each.value}.get(each.kind) for each in won]
    runs = play.runs[plan.number]
    assert runs in ([], allowed), f"{plan} paid {runs}, and {won} won"
    if play.program.is_calm and play.unit == 1 and not play.site.counts["DeadlockError"]:
        assert runs == [each for each in allowed if each], f"{plan} was allowed, and never ran"


def check_not_early(play, began, ended, seconds):
    waited = (play.ended_at[ended] - play.began_at[began]) / play.unit
    assert waited > seconds - 0.01, f"a timer of {seconds} seconds fired after {waited}"


def check_cycle(play, text):
    """G6: a turn of each agent that it names was to ask the next, and had come that far."""
    play.site.counts["DeadlockError"] += 1
    asks = {
        (turn.agent, each.agent)
        for turn in play.plans.values()
        if isinstance(turn, p.Turn) and play.requests[turn.number]
        for each in turn.calls()
        if isinstance(each, p.Turn)
    }
    names = re.findall(r"(?:desk/| )([abc])(?= ->|\.|$)", text)
    assert names and set(pairwise(names)) <= asks, f"G6: false alarm: {text}"


async def check_what_is_left(play, results):
    for agent in play.agents.values():
        history = agent.messages if play.is_spawned else await agent.history()
        assert_sound(history)
        for result in (result for message in history for result in message.results):
            assert results.get(result.call_id, result) == result, "the records and events differ"
    assert await play.s.waiting() == await play.s.approvals() == []
    if not play.is_spawned:
        assert {each.state async for each in play.s.conversations()} <= {"idle", "failed"}
        assert await either_loop(hosting_of(play.s).link.do)(Fire()) is None, "a timer is left"
