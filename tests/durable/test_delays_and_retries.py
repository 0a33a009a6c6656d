"""Sends that join their inbox later, and those that go on from a failure."""

import time
from datetime import UTC, datetime, timedelta

import pytest
import trio

from retinue import Agent, AgentAbortError, ModelFailure, Supervisor, ToolContext, ToolFatalError
from retinue.testing import ScriptedModel, call
from tests.agents.kit import City, assert_sound
from tests.durable.kit import parrot, raises_code

WEEK = 7 * 86400


async def inputs(address):
    return [turn.messages[0].text for turn in await address.turns()]


async def test_a_delayed_send_holds_up_nothing_and_is_never_early(s, client):
    s.host("a", parrot)
    address, began = client.address("a", "1"), time.time()
    second = address.send("second", at=datetime.now(UTC) + timedelta(seconds=0.4))
    first = address.send("first", delay=0.3)
    dropped, cleared = (address.send(text, delay=WEEK) for text in ("dropped", "cleared"))
    address.send("past", at=datetime(2000, 1, 1, tzinfo=UTC))
    dropped.cancel()
    assert (await first.result()).ok and time.time() - began >= 0.3
    assert (await second.result()).ok and time.time() - began >= 0.4
    assert (cleared.state, await address.clear()) == ("queued", 1)
    for handle in (dropped, cleared):
        with pytest.raises(AgentAbortError):
            await handle.result()
    assert await inputs(address) == ["past", "first", "second"]


async def test_a_week_later_the_conversation_is_still_there(autojump_clock):
    async with Supervisor(forget_after=86400) as s:
        s.host("a", parrot)
        await (address := s.address("a", "1")).ask("hello")
        began = trio.current_time()
        await address.send("again", delay=WEEK).result()
        assert WEEK <= trio.current_time() - began < WEEK + 1
        assert await inputs(address) == ["hello", "again"]


async def test_with_no_store_leaving_waits_only_for_the_sends_that_are_due(autojump_clock):
    async def slowly(request):
        await trio.sleep(10)
        return "done"

    async with Supervisor() as s:
        s.host("a", lambda id: Agent(ScriptedModel(slowly)))
        _, due, not_due = (s.address("a", "1").send("go", delay=each) for each in (0, 1, WEEK))
        await trio.sleep(2)
    assert (due.state, not_due.state) == ("done", "aborted")
    assert trio.current_time() < WEEK


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delay": -1}, "at least 0"),
        ({"delay": float("nan")}, "at least 0"),
        ({"delay": float("inf")}, "100 years"),
        ({"delay": timedelta(days=1)}, "number"),
        ({"at": datetime(2040, 1, 1)}, "time zone"),
        ({"at": "2040-01-01"}, "datetime"),
        ({"at": datetime.now(UTC), "delay": 1}, "not both"),
    ],
)
async def test_a_time_that_is_none_is_refused(options, cause):
    async with Supervisor() as s:
        s.host("a", parrot)
        with raises_code("INVALID_OPTIONS", cause):
            s.address("a", "1").send("go", **options)


async def test_a_retry_goes_on_with_the_same_options_and_runs_no_call_again(s, client):
    seen = []

    async def pay(ctx: ToolContext) -> str:
        seen.append(ctx.context)
        return "paid"

    async def fail() -> str:
        raise ToolFatalError("The bank is closed.")

    oslo = '{"name": "Oslo", "population": 1}'
    model = ScriptedModel([call(pay), ModelFailure("down"), call(fail), call(pay), oslo])
    s.host("a", lambda id: Agent(model, tools=[pay, fail]))
    address = client.address("a", "1")
    failed = address.send("go", output=City, context={"tenant": 7})
    assert not (await failed.result()).ok
    fatal = await client.retry(failed.id)
    with pytest.raises(ToolFatalError):
        await fatal.result()
    with raises_code("CONFLICT", "moved on"):
        await client.retry(failed.id)
    result = await (done := await client.retry(fatal.id, City)).result()
    assert (result.unwrap(), result.usage.requests) == (City("Oslo", 1), 2)
    assert seen == [{"tenant": 7}] * 2
    assert_sound(history := await address.history())
    assert [message.text for message in history if message.role == "user"] == ["go"]
    assert [turn.status for turn in await address.turns()] == ["failed", "failed", "done"]
    with raises_code("CONFLICT", "is done"):
        await client.retry(done.id)
    with raises_code("NOT_FOUND"):
        await client.retry("nothing")


async def test_a_retry_sends_an_input_that_never_began_and_asks_again_for_a_bad_answer():
    made, model = [], ScriptedModel(["no", "no", "7"])

    def make(id):
        made.append(id)
        return Agent(model) if len(made) > 1 else None

    async with Supervisor() as s:
        s.host("a", make)
        handle = s.address("a", "1").send("go", output=int)
        with raises_code("INVALID_OPTIONS"):
            await handle.result()
        handle = await s.retry(handle.id)
        assert (await handle.result()).error.kind == "parse"
        assert (await (await s.retry(handle.id, int)).result()).unwrap() == 7
        history = await s.address("a", "1").history()
    assert history[0].text == "go" and history[-2].text.startswith("That answer cannot be used")


async def test_a_key_does_not_run_a_send_that_a_retry_has_taken_up(s):
    model = ScriptedModel([ModelFailure("busy", status=503, retryable=True), "once"])
    s.host("a", lambda id: Agent(model))
    address = s.address("a", "1")
    await (failed := address.send("go", key="k")).result()
    assert (await (await s.retry(failed.id)).result()).unwrap() == "once"
    assert not (await address.ask("go", key="k")).ok
    assert len(model.requests) == 2
