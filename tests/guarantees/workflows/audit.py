"""What must hold once a program has been played: Retinue's account against the ledger."""

from collections import Counter, defaultdict

from retinue import (
    ActionError,
    ActionFinished,
    ActionRetried,
    ActionStarted,
    AgentAbortError,
    RetinueError,
    StepCompleted,
    ToolFinished,
    ToolStarted,
    TurnEnded,
    TurnStarted,
)
from retinue.actors.loops import either_loop
from retinue.errors import leaves
from retinue.stores.ops import Fire
from retinue.supervisor import hosting_of
from tests.durable.kit import events_of
from tests.guarantees.waiting.audit import only
from tests.guarantees.workflows import plans as p
from tests.guarantees.workflows.workers import BadItem


async def audit(play):
    ledger, counts = play.ledger, play.site.counts
    is_rough = any(process.has_lost_writes for process in play.processes)
    assert is_rough or not counts["crash"], "a run was taken for crashed"
    waits = defaultdict(list)
    for id, handles in play.handles.items():
        for handle in handles:
            await check_ending(play, handle)
            check_events(events := await events_of(handle))
            steps = sum(step.usage.requests for step in only(StepCompleted, events))
            assert handle.usage.requests >= steps, "G5: usage was lost"
            waits[id].append((handle.id, events))
        await check_usage(play, id, is_rough)
    check_signals(play, waits)
    for key, calls in ledger.calls.items():
        check_calls(play, key, calls, is_rough)
    for key, sightings in ledger.sightings.items():
        check_sightings(play, key, sightings)
    await check_what_is_left(play)
    counts["calls"] += sum(map(len, ledger.calls.values()))
    counts["replayed"] += sum(len(each) - 1 for each in ledger.sightings.values())
    counts["retried"] += sum(len(each) - 1 for each in play.handles.values())


async def check_ending(play, handle):
    """G1: it has settled, in a way that the program accounts for."""
    try:
        (await handle.result()).unwrap()
    except AgentAbortError:
        assert {"cancel", "clear"} & {t.what for t in play.program.troubles}, "a run was aborted"
    except Exception as raised:
        for error in leaves(raised):
            if isinstance(error, RetinueError) and error.code == "REMOTE_ERROR":
                kinds = "BadItem", "TimeoutError", "ExceptionGroup"
                assert any(kind in str(error.to_dict()) for kind in kinds), error.to_dict()
            else:
                assert isinstance(error, ActionError | BadItem | TimeoutError), repr(error)


def check_events(events):
    """Each start has one end, and nothing follows the end of an action that has worked."""
    is_open, is_done = defaultdict(bool), set()
    for event in only(ActionStarted | ActionRetried | ActionFinished, events):
        which = event.path, event.parent_call_id, event.name
        assert which not in is_done, f"an action went on after its end: {event}"
        if isinstance(event, ActionFinished):
            is_done.update([which] if event.action.state == "done" else [])
        else:
            assert is_open[which] == isinstance(event, ActionRetried), f"it began twice: {event}"
        is_open[which] = not isinstance(event, ActionFinished)
    assert not any(is_open.values()), f"an action has no end: {dict(is_open)}"
    starts = Counter(event.call.id for event in only(ToolStarted, events))
    assert starts == Counter(event.result.call_id for event in only(ToolFinished, events))
    begun = Counter(event.turn_id for event in only(TurnStarted, events))
    # A subagent whose end its parent had not stored is resumed, and may then end in another way.
    ended = Counter((event.turn_id, event.status) for event in only(TurnEnded, events))
    assert begun.keys() == {turn_id for turn_id, _ in ended}
    assert {*starts.values(), *begun.values(), *ended.values()} <= {1}, "an event is stored twice"


async def check_usage(play, id, is_rough):
    [send] = [each for each in play.program.sends if each.id == id]
    made = sum(count for key, count in play.ledger.requests.items() if key[0] == id)
    counted = sum(handle.usage.requests for handle in play.handles[id])
    assert counted <= made, "G5: usage was counted twice"
    assert counted == made or is_rough, "G5: usage was lost"
    if send.requests:
        assert all(h.usage.requests <= send.requests for h in play.handles[id]), "over budget"
    elif not play.is_spawned:
        spent = (await play.s.spent(f"budget-{id}")).requests
        assert spent == made or (is_rough and spent >= counted), f"G5: {spent} of {made} spent"


def check_calls(play, key, calls, is_rough):
    node = play.nodes[int(key.rpartition("/")[2].partition(":")[0])]
    tries = len(play.handles[key[0]])
    if not getattr(node, "is_idempotent", False):
        # Only a retry of the run calls it again, and only if it has raised.
        assert set(calls[:-1]) <= {"raised"} and len(calls) <= tries, f"G7: {key} ran {calls}"
    elif not is_rough:
        assert "returned" not in calls[:-1], f"{key} ran again after it had returned"
        assert calls.count("raised") <= tries * (node.retries + 1), f"{key} has too many retries"


def check_sightings(play, key, sightings):
    """What the function has seen, it sees again. A retry or a deploy frees only some of that."""
    has_changed = play.program.changes and len(play.processes) > 2
    for number, first in enumerate(sightings):
        node, value = first.node, first.value
        is_code = isinstance(node, p.Race | p.Try | p.Hurry | p.Map)
        for later in sightings[number + 1 :] if first.is_firm else ():
            if first.run != later.run and (first.state != "done" or is_code):
                continue
            if later.state == "cut" or (is_code and has_changed):
                continue
            now = later.state, later.value
            assert now == (first.state, value), f"{key} was {first.state, value}, and is now {now}"
        if first.state == "done" and isinstance(node, p.Run):
            calls = play.ledger.calls[key]
            assert calls[int(value.rpartition("#")[2]) - 1] == "returned" and key in value
        if first.state == "failed" and value.endswith("DeadlockError"):
            play.site.counts["deadlock"] += 1
            asked = {each.at for each in play.nodes.values() if isinstance(each, p.AskFlow)}
            assert asked >= {"a", "b"}, "G6: a false alarm"
        if isinstance(node, p.Sleep) or (isinstance(node, p.Wait) and first.state == "failed"):
            began = min(at for (_, each), at in play.ledger.entered.items() if each == key)
            seconds = node.seconds if isinstance(node, p.Sleep) else node.timeout
            assert first.at - began > (seconds - 0.1) * play.unit, f"{key} was early"


def check_signals(play, runs):
    """Each is taken once by a run, and in order, and no wait times out while there is one."""
    takers = defaultdict(set)
    for key, sightings in play.ledger.sightings.items():
        for each in sightings:
            if isinstance(each.node, p.Wait) and each.state == "done" and each.is_firm:
                takers[each.value, each.run].add(key)
    assert all(len(keys) == 1 for keys in takers.values()), f"a signal was taken twice: {takers}"
    for id, tries in runs.items():
        for run, events in tries:
            ended = [event.action for event in only(ActionFinished, events)]
            for signal in p.SIGNALS:
                taken = {each.result for each in ended if each.signal == signal}
                given = [each for each in play.ledger.given[id, signal] if each.run == run]
                if left := [each for each in given if each.value not in taken]:
                    later = {each.value for each in given if each.value > left[0].value}
                    assert not later & taken, f"the signal {left[0]} was lost"
                    check_timeouts(play, id, run, signal, left[0])


def check_timeouts(play, id, run, signal, left):
    for (each, key), began in play.ledger.entered.items():
        node = play.nodes[int(key.rpartition("/")[2])]
        if each == run and isinstance(node, p.Wait) and node.signal == signal:
            firsts = [seen for seen in play.ledger.sightings.get(key, ())[:1] if seen.run == run]
            if any(seen.state == "failed" for seen in firsts) and play.handles[id][0].id == run:
                assert left.at >= began + node.timeout * play.unit, f"{key} missed {left}"


async def check_what_is_left(play):
    assert await play.s.waiting() == await play.s.approvals() == []
    if play.is_spawned:
        return
    states = {each.id: each.state async for each in play.s.conversations()}
    assert set(states.values()) <= {"idle", "failed"}, f"G2: a child is left: {states}"
    link = hosting_of(play.s).link
    assert await either_loop(link.do)(Fire()) is None, "a timer is left"
    if play.unit == 1:
        left = "SELECT role, name FROM items WHERE role IN ('note', 'control')"
        for query in (left, "SELECT * FROM requests"):
            assert not (rows := link.store._db.execute(query).fetchall()), f"left: {rows}"
