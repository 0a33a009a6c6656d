"""The guarantees, each as a comparison of what Retinue says with what the ledger says."""

import traceback

from retinue import AbortError, Err, Ok, RetinueError, ToolFatalError
from tests.guarantees.ledger import SETTLED

# G1: every handle settles exactly once.


def watch_handle(ledger, entry):
    """Called after every step of the scheduler, so it sees the moment that a handle settles."""
    state = entry.handle.state
    if entry.first_settled_as is not None:
        ledger.expect(state == entry.first_settled_as, f"G1: {entry.prompt} settled again")
    elif state in SETTLED:
        entry.first_settled_as = state
        ledger.expect(state == "aborted" or not entry.must_abort, f"G1: {entry.prompt} not aborted")
        turn_ended(ledger, entry, entry.handle.usage)


def settled_for_good(ledger, entry, outcome):
    ledger.expect(not entry.handle.cancel(), f"G1: {entry.prompt} was cancelled after its end")
    state = entry.handle.state
    ledger.expect(state == entry.first_settled_as, f"G1: {entry.prompt} settled again")
    ledger.expect(outcome is entry.outcome, f"G1: {entry.prompt} gave two outcomes")
    ledger.expect(
        isinstance(outcome, AbortError) == (state == "aborted"),
        f"G1: {entry.prompt} is {state}, but gave {outcome!r}",
    )
    counted_once(ledger, entry, entry.handle.usage)


# G2: when a handle settles, nothing it owned is still running.


def nothing_runs(ledger, entry):
    for member in entry.family():
        lives_on = member is not entry and member.is_subagent and member.actor in ledger.alive
        ledger.expect(
            not member.running and not lives_on,
            f"G2: {member.prompt} still runs after the end of {entry.prompt}",
        )
        member.ended = True


def may_start(ledger, entry):
    ledger.expect(not entry.ended, f"G2: work for {entry.prompt} starts after its end")


# G3: history is always valid.


def paired(ledger, messages):
    waiting = []
    for message in messages:
        if message.role == "tool":
            for result in message.parts:
                ledger.expect(waiting[:1] == [result.call_id], "G3: a result is out of place")
                del waiting[:1]
        else:
            ledger.expect(not waiting, "G3: a message comes between a call and its result")
            waiting = [call.id for call in message.calls]
    ledger.expect(not waiting, "G3: a call has no result")


def calls_are_kept(ledger, entry, messages):
    """Dropping a step would keep the pairs whole too, but hide effects from the model."""
    results = {part.call_id: part for m in messages if m.role == "tool" for part in m.parts}
    for call_id, returned in entry.calls.items():
        result = results.get(call_id)
        ledger.expect(
            result and (result.is_error if returned is None else result.content == returned),
            f"G3: a call of {entry.prompt} returned {returned!r}, but history has {result}",
        )


# G4: a child's conversation never enters its parent's history, errors or logs.


def private_to(ledger, actor, thing):
    others = ledger.actors_quoted_in(thing) - {actor}
    ledger.expect(not others, f"G4: the conversation of {others} shows in {thing!r}")


def safe_to_log(ledger, thing):
    private_to(ledger, None, thing)


# G5: every reported token is counted once, at every level above it.


def counted_once(ledger, entry, usage):
    family = entry.family()
    spent = sum(e.tokens for e in family), sum(e.requests for e in family)
    counted = usage.total_tokens, usage.requests
    ledger.expect(counted == spent, f"G5: {entry.prompt} spent {spent}, but counts {counted}")


# G6: the wait that closes a cycle raises and names it. The watchdog finds those that do not.


def real_cycle(ledger, waiter, target, cycle):
    delegations = [(e.owner.actor, e.actor) for e in ledger.current.values() if e.is_subagent]
    named = set(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    ledger.expect(
        (waiter, target) in named and named <= {*ledger.waits, *delegations},
        f"G6: {cycle} is not a cycle that {waiter} closed by waiting for {target}",
    )


# The moments at which several of them apply.


def turn_ended(ledger, entry, usage):
    nothing_runs(ledger, entry)
    counted_once(ledger, entry, usage)


def history(ledger, actor, messages):
    paired(ledger, messages)
    private_to(ledger, actor, messages)


def outcome_seen(ledger, entry, outcome):
    """A caller got a result or an error."""
    entry.outcome = outcome
    nothing_runs(ledger, entry)
    if isinstance(outcome, Ok | Err | AbortError | ToolFatalError):
        messages = outcome.messages if isinstance(outcome, Exception) else outcome.turn.messages
        history(ledger, entry.actor, messages)
        calls_are_kept(ledger, entry, messages)
        counted_once(ledger, entry, outcome.usage)
    if isinstance(outcome, RetinueError):
        private_to(ledger, entry.actor, vars(outcome))
        safe_to_log(ledger, (outcome, outcome.to_dict(), traceback.format_exception(outcome)))
    else:
        private_to(ledger, entry.actor, outcome)


def supervisor_left(ledger):
    ledger.expect(not ledger.alive, f"G2: {ledger.alive} outlived the supervisor")
    for entry in ledger.entries.values():
        if entry.handle is not None:
            ledger.expect(entry.handle.state in SETTLED, f"G1: {entry.prompt} never settled")
        ledger.expect(not entry.running, f"G2: {entry.prompt} outlived the supervisor")
