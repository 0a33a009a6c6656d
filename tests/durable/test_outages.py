"""A model that fails for a while: keys that run again, and backlogs that wait."""

from itertools import pairwise

import pytest
import trio

from retinue import (
    Agent,
    Budget,
    File,
    ModelFailure,
    Supervisor,
    TurnStarted,
    tool,
)
from retinue.models import ChatCompletions
from retinue.testing import ScriptedModel, call
from tests.agents.kit import InOrder, aborted, counts, echo, requests, roles, scripted, texts
from tests.durable.kit import events_of, raises_code
from tests.support.valkey import free_port

DOWN = ModelFailure("down", status=503)


class Provider:
    """Fails while it `is_down`, and always for the input "poison". A request takes `seconds`."""

    def __init__(self, seconds=0):
        self.is_down, self.seconds, self.times = True, seconds, []

    async def reply(self, request):
        self.times.append(trio.current_time())
        await trio.sleep(self.seconds)
        return DOWN if self.is_down or request.messages[-1].text == "poison" else "done"

    def agent(self, id):
        return Agent(ScriptedModel(self.reply))


async def test_a_key_runs_again_after_a_passing_failure_and_then_holds(s, client):
    s.host("a", (provider := Provider()).agent)
    address = client.address("a", "1")
    for _ in range(2):
        failed = address.send("pay", key="k")
        assert (await failed.result()).error.status == 503
    with raises_code("KEY_CONFLICT"):
        await address.ask("other", key="k")
    provider.is_down = False
    twins = [address.send("pay", key="k") for _ in range(3)]
    results = [await twin.result() for twin in twins]
    assert [result.unwrap() for result in results] == ["done"] * 3
    assert ((await failed.result()).ok, len(provider.times)) == (False, 3)
    assert results[0].turn.messages == await address.history()
    assert roles(await address.history()) == ["user", "assistant"]
    found = await client.handle(failed.id)
    assert sum(isinstance(event, TurnStarted) for event in await events_of(found)) == 1


async def test_a_send_that_runs_again_after_others_is_in_the_history_once_and_last(s):
    s.host("a", (provider := Provider()).agent)
    address = s.address("a", "1")
    await address.ask("same", key="1")
    await address.ask("same", key="2")
    provider.is_down = False
    await address.ask("other")
    for key in "12":
        assert (await address.ask("same", key=key)).ok
    history = [message.text for message in await address.history()]
    assert history == ["other", "done", "same", "done", "same", "done"]


async def test_a_send_that_runs_again_goes_on_from_its_repairs(s):
    model = ScriptedModel(["no number", DOWN, "7"])
    s.host("a", lambda id: Agent(model))
    address = s.address("a", "1")
    assert not (await address.ask("count", key="k", output=int)).ok
    assert (await address.ask("count", key="k", output=int)).unwrap() == 7
    assert model.requests[2].messages == model.requests[1].messages


async def test_a_send_whose_message_was_reset_away_adds_it_again(s):
    s.host("a", (provider := Provider()).agent)
    address = s.address("a", "1")
    await address.ask("pay", key="k")
    await address.reset()
    provider.is_down = False
    await address.ask("pay", key="k")
    assert texts(await address.history()) == ["pay"]


@pytest.mark.parametrize(
    "script", [[call(echo), DOWN], [ModelFailure("bad", status=400)]], ids=["a call", "lasting"]
)
async def test_any_other_failure_stays_under_its_key(s, script):
    model = ScriptedModel([*script, "done"])
    s.host("a", lambda id: Agent(model, tools=[echo]))
    first = await s.address("a", "1").ask("pay", key="k")
    assert await s.address("a", "1").ask("pay", key="k") == first
    assert (first.ok, len(model.requests)) == (False, len(script))


async def test_a_server_that_cannot_be_reached_is_a_passing_failure():
    gone = ChatCompletions("m", base_url=f"http://127.0.0.1:{free_port()}", retries=0)
    model = InOrder(gone, ScriptedModel(["done"]))
    async with Supervisor() as s:
        s.host("a", lambda id: Agent(model))
        assert (await s.address("a", "1").ask("hi", key="k")).error.retryable
        assert (await s.address("a", "1").ask("hi", key="k")).ok


async def test_a_turn_that_asks_again_under_a_key_counts_both_tries(s):
    @tool
    async def insist() -> str:
        callee = s.address("callee", "1")
        return str([(await callee.ask("go", key="k")).ok for _ in range(2)])

    model = ScriptedModel([DOWN, "done"])
    s.host("callee", lambda id: Agent(model))
    s.host("lead", lambda id: scripted(call(insist), "done", tools=[insist]))
    result = await s.address("lead", "1").ask("go")
    assert result.turn.messages[2].results[0].content == "[False, True]"
    assert counts(result.usage) == requests(4)


@pytest.mark.parametrize(("outage", "addresses"), [(15, 100), (3600, 100), (1800, 50)])
async def test_a_backlog_outlasts_an_outage(autojump_clock, outage, addresses):
    provider = Provider(seconds=1)
    async with Supervisor() as s:
        s.host("a", provider.agent, max_running=5)
        handles = [s.address("a", str(n % addresses)).send("hi") for n in range(100)]
        await trio.sleep(outage)
        provider.is_down, tried = False, provider.times[5:]
        failed = sum([not (await handle.result()).ok for handle in handles])
        took = trio.current_time() - outage
    assert failed == 5  # They were at work when it began.
    assert all(later - earlier >= 1 for earlier, later in pairwise(tried))
    assert took <= 15 + 1 + 100 / 5 + 1  # a pause, a probe, and then full speed


async def test_a_lone_sender_is_told_of_each_failure_at_once(autojump_clock):
    provider = Provider(seconds=1)
    async with Supervisor() as s:
        s.host("a", provider.agent)
        for _ in range(5):
            assert not (await s.address("a", "1").ask("hi")).ok
    assert provider.times == [0, 1, 2, 3, 4]


async def test_messages_that_always_fail_hold_up_no_others_for_long(autojump_clock):
    (provider := Provider(seconds=1)).is_down = False
    async with Supervisor() as s:
        s.host("a", provider.agent, max_running=1)
        inputs = ["poison"] * 3 + ["hi"] * 10
        handles = [s.address("a", str(n)).send(text) for n, text in enumerate(inputs)]
        assert [(await handle.result()).ok for handle in handles] == [False] * 3 + [True] * 10
        assert trio.current_time() < 30


async def test_files_that_the_server_answers_with_a_500_are_no_outage(autojump_clock):
    def reply(request):
        has_file = len(request.messages[-1].parts) > 1
        return ModelFailure("image input is not supported", status=500) if has_file else "done"

    photo = ["What is it?", File(data=b"\x89PNG\0", media_type="image/png")]
    async with Supervisor() as s:
        s.host("a", lambda id: Agent(ScriptedModel(reply)), max_running=2)
        handles = [s.address("a", str(n)).send(photo) for n in range(20)]
        assert (await s.address("a", "other").ask("hi")).ok
        assert [(await handle.result()).error.status for handle in handles] == [500] * 20
        assert trio.current_time() == 0


async def test_a_500_that_speaks_of_files_is_an_outage_if_none_was_sent(autojump_clock):
    def reply(request):
        return ModelFailure("too many open files", status=500) if trio.current_time() < 9 else "ok"

    async with Supervisor() as s:
        s.host("a", lambda id: Agent(ScriptedModel(reply)), max_running=1)
        handles = [s.address("a", str(n)).send("hi") for n in range(9)]
        assert [(await handle.result()).ok for handle in handles] == [False] + [True] * 8


async def test_an_outage_that_never_ends_fails_a_small_backlog_in_the_end(autojump_clock):
    async with Supervisor() as s:
        s.host("a", Provider(seconds=1).agent, max_running=1)
        handles = [s.address("a", str(n)).send("hi") for n in range(3)]
        assert [(await handle.result()).error.status for handle in handles] == [503] * 3
        assert trio.current_time() < 180


async def test_a_held_turn_can_be_cancelled_and_other_kinds_go_on(autojump_clock):
    async with Supervisor(drain_timeout=0) as s:
        s.host("a", Provider(seconds=1).agent, max_running=1)
        s.host("b", lambda id: scripted("fine"))
        handles = [s.address("a", str(n)).send("hi") for n in range(9)]
        await trio.sleep(20)
        assert handles[1].state == "running"
        handles[1].cancel()
        await aborted(handles[1])
        assert (await s.address("b", "1").ask("hi")).ok
        assert trio.current_time() == 20


async def test_a_probe_with_no_budget_left_reports_the_failure(autojump_clock):
    async with Supervisor() as s:
        s.host("a", Provider(seconds=1).agent, max_running=1)
        budget = Budget(requests=1)
        handles = [s.address("a", str(n)).send("hi", budget=budget) for n in range(3)]
        assert [(await handle.result()).error.status for handle in handles] == [503] * 3


async def test_held_turns_pass_to_the_next_worker(durable):
    provider = Provider()
    async with Supervisor(store=durable) as s:
        s.host("a", provider.agent, max_running=1)
        handles = [s.address("a", str(n)).send("hi") for n in range(4)]
        await handles[0].result()
        await anext(handles[1].events())
    provider.is_down = False
    async with Supervisor(store=durable) as s:
        s.host("a", provider.agent)
        assert all([(await (await s.handle(each.id)).result()).ok for each in handles[1:]])
        assert texts(await s.address("a", "1").history()) == ["hi"]
