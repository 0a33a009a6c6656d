"""Compares what was sent with the results, the histories and the tools' own log."""

from collections import Counter, defaultdict

from retinue import TurnEnded, TurnStarted

ROLES = ["user", "assistant", "tool", "assistant", "tool", "assistant"]
REQUESTS = 5  # three by the shop and two by its clerk


async def audit(s, sent, log, paused):
    """Waits for every handle. `paused` holds the ids of the processes that outlived a lease."""
    results = {turn: await h.result() for turns in sent.values() for turn, h in turns.items()}
    lines = defaultdict(list)
    for line in log.lines("paying", "paid", "looked", "request"):
        lines[line.turn].append(line)
    counts = Counter(conversations=len(sent), messages=len(results))
    for id, handles in sent.items():
        history = await s.address("shop", id).history()
        inputs = [message.parts[0].text for message in history if message.role == "user"]
        assert inputs == list(handles), "messages were lost, repeated or reordered"
        assert history == tuple(m for turn in handles for m in results[turn].turn.messages)
        transcript = [(t.id, t.messages, t.usage) for t in await s.address("shop", id).turns()]
        ended = [results[turn] for turn in handles]
        assert transcript == [(r.turn.id, r.turn.messages, r.usage) for r in ended]
        for turn, handle in handles.items():
            assert results[turn].unwrap() == f"done {turn}"
            counts += check_turn(results[turn], lines[turn])
            await check_events(handle)
    check_order_of_effects(log, paused)
    return counts


def check_turn(result, lines):
    messages = result.turn.messages
    assert [message.role for message in messages] == ROLES
    calls, answers = messages[1].parts + messages[3].parts, messages[2].parts + messages[4].parts
    assert [call.id for call in calls] == [answer.call_id for answer in answers]

    paying, paid, looked, requests = (
        [line.detail for line in lines if line.what == what]
        for what in ("paying", "paid", "looked", "request")
    )
    assert len(paying) == len(set(paying)), f"a payment was started twice: {lines}"
    counts = Counter({"payments": len(paid), "idempotent calls run again": len(looked) - 1})
    for call, answer in zip(calls, answers, strict=True):
        if call.name == "look_up":
            assert (answer.content, set(looked)) == ("found", {call.id})
        elif answer.content == "paid":
            assert call.arguments.get("payee", "clerk") in paid
        else:
            assert "outcome is unknown" in answer.content
            assert answer.is_error == (call.name == "pay"), "the clerk was not rejoined"
            counts["payments of unknown outcome"] += 1
    assert REQUESTS <= result.usage.requests <= len(requests), "usage was lost or counted twice"
    return counts


async def check_events(handle):
    own = [type(event) async for event in handle.events() if len(event.path) == 1]
    assert (own[0], own[-1], own.count(TurnEnded)) == (TurnStarted, TurnEnded, 1), own


def check_order_of_effects(log, paused):
    """A lease stops writes, not tools, so a worker that was paused may finish a call late."""
    numbers = defaultdict(list)
    for line in log.lines("paid", "looked"):
        if line.pid not in paused:
            id, number = line.turn.split(".")
            numbers[id].append(int(number))
    for id, seen in numbers.items():
        assert seen == sorted(seen), f"the turns of {id} overlapped"
