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
        if result := results.get(call_id):
            kept = result.is_error if returned is None else result.content == returned
        else:  # an item, whose batch must tell of it
            result = results.get(call_id.rpartition(".")[0])
            kept = result and (returned or "") in result.content
        ledger.expect(
            kept, f"G3: a call of {entry.prompt} returned {returned!r}, but history has {result}"
        )


def input_is_kept(ledger, entry, messages):
    times = sum(message.text == entry.prompt for message in messages)
    ledger.expect(
        times == 1 if entry.requests else times <= 1,
        f"G3: history has {entry.prompt} {times} times",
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


def real_cycle(ledger, waiter, target, cycle, restart_waits=()):
    delegated = [e for e in ledger.entries.values() if e.is_delegated and not e.ended]
    delegations = [(e.owner.actor, e.actor) for e in delegated]
    named = set(zip(cycle, cycle[1:] + cycle[:1], strict=True))
    ledger.expect(
        (waiter, target) in named and named <= {*ledger.waits, *delegations, *restart_waits},
        f"G6: {cycle} is not a cycle that {waiter} closed by waiting for {target}",
    )


# Budgets: `requests` and `tool_calls` are exact, and no request starts once the tokens are gone.


def spend(ledger, entry, what):
    for purse in entry.purses:
        purse.spent[what] += 1
        within = purse.spent[what] <= purse.limit(what)
        if what == "requests":
            known = purse.spent["tokens"] - ledger.tokens_on_their_way(purse)
            within &= known < purse.limit("tokens")
        ledger.expect(within, f"Budget: {entry.prompt} passed {purse}")


def out_of_budget(ledger, entry):
    """The ledger misses a delegation that fails at once, so it cannot clear `tool_calls`."""
    ledger.expect(
        any(
            purse.spent["requests"] >= purse.limit("requests")
            or purse.spent["tokens"] >= purse.limit("tokens")
            or purse.limit("tool_calls") < float("inf")
            for purse in entry.purses
        ),
        f"Budget: {entry.prompt} was stopped with room left in {entry.purses}",
    )


# Approvals: the nearest approver is asked, and no call runs without its yes.


def right_approver(ledger, entry, asked):
    ledger.expect(asked == entry.approver, f"Approval: {asked} was asked, not {entry.approver}")


def was_approved(ledger, number):
    ledger.expect(number in ledger.approved, f"Approval: call {number} ran unapproved")
    ledger.approved.discard(number)


# Steering is delivered exactly once, and handoffs decide who speaks.


def steers_delivered(ledger, actor, messages, too_late=()):
    texts = [message.text for message in messages]
    for text in sorted(ledger.steers[actor].keys() - too_late):
        times = texts.count(text)
        ledger.expect(times == 1, f"Steering: {actor} has {text} {times} times")


def steers_answered(ledger, actor, turn):
    unheard = {text for text, id in ledger.steers[actor].items() if id == turn.id} - ledger.heard
    ledger.expect(not unheard, f"Steering: {actor} gave a full answer without seeing {unheard}")


def right_speaker(ledger, speaker, messages):
    tools = [result.name for m in messages for result in m.results if not result.is_error]
    targets = [name.removeprefix("transfer_to_") for name in tools if name.startswith("transfer")]
    expected = targets[-1] if targets else "itself"
    ledger.expect(speaker == expected, f"Handoff: {speaker} speaks, not {expected}")


# The moments at which several of them apply.


def turn_ended(ledger, entry, usage):
    nothing_runs(ledger, entry)
    counted_once(ledger, entry, usage)


def history(ledger, actor, messages):
    paired(ledger, messages)
    private_to(ledger, actor, messages)


def request_made(ledger, entry, speaker, messages):
    history(ledger, entry.actor, messages)
    whole = ledger.whole(entry.actor, messages)
    steers_delivered(ledger, entry.actor, whole, ledger.steers_on_their_way())
    right_speaker(ledger, speaker, whole)


def outcome_seen(ledger, entry, outcome):
    """A caller got a result or an error."""
    entry.outcome = outcome
    nothing_runs(ledger, entry)
    if isinstance(outcome, Ok | Err | AbortError | ToolFatalError):
        messages = outcome.messages if isinstance(outcome, Exception) else outcome.turn.messages
        history(ledger, entry.actor, messages)
        calls_are_kept(ledger, entry, messages)
        counted_once(ledger, entry, outcome.usage)
    if isinstance(outcome, Ok) and outcome.stopped is None:
        steers_answered(ledger, entry.actor, outcome.turn)
    if isinstance(outcome, Ok) and outcome.stopped == "budget":
        out_of_budget(ledger, entry)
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
