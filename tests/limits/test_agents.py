"""A turn, its tools and its input."""

import json
import threading

import pytest
import trio
import trio.testing

from retinue import (
    Agent,
    AgentAbortError,
    Budget,
    Instruct,
    Limits,
    ParseFailure,
    Supervisor,
    generate,
    parallelize,
    subagent,
    tool,
)
from retinue.models import Price
from retinue.testing import ScriptedModel, call
from tests.durable.kit import raises_code
from tests.limits.kit import MIB, answers, nested, until


async def repeat(times: int) -> str:
    return "é" * times


class Crowd:
    """A tool that notes how many of its calls ran at once."""

    now = most = 0

    async def join(self, n: int) -> int:
        self.now += 1
        self.most = max(self.most, self.now)
        await trio.sleep(1)
        self.now -= 1
        return n


@pytest.mark.parametrize(("steps", "stopped"), [(100, None), (101, "max-steps")])
async def test_a_turn_has_100_steps(steps, stopped):
    model = ScriptedModel([call(repeat, times=1)] * (steps - 1) + ["done", "done"])
    async with Supervisor() as s:
        agent = s.spawn(Agent(model, tools=[repeat]))
        result = await agent.ask("Go")
        assert (result.stopped, result.usage.requests) == (stopped, 100)
        assert (await agent.ask("Go on")).response == "done"


@pytest.mark.parametrize(("most", "stopped"), [(16, None), (15, "token-limit")])
async def test_a_turn_stops_once_a_step_of_15_tokens_reaches_max_context_tokens(most, stopped):
    model, limits = ScriptedModel([call(repeat, times=1), "done"]), Limits(max_context_tokens=most)
    async with Supervisor() as s:
        result = await s.spawn(Agent(model, tools=[repeat], limits=limits)).ask("Go")
    assert result.stopped == stopped


async def test_a_turn_is_aborted_at_its_timeout(autojump_clock):
    async def reply(request):
        await trio.sleep(float(request.messages[-1].text))
        return "done"

    async with Supervisor() as s:
        agent = s.spawn(Agent(ScriptedModel(reply), limits=Limits(timeout=30)))
        with pytest.raises(AgentAbortError, match="30"):
            await agent.ask("30.1")
        assert (await agent.ask("29.9")).response == "done"


async def test_output_is_asked_for_once_more():
    assert (await generate(ScriptedModel(["no", "[1]"]), "Go", output=list[int])).response == [1]
    result = await generate(ScriptedModel(["no", "nor", "[1]"]), "Go", output=list[int])
    assert (type(result.error), result.error.text) == (ParseFailure, "nor")


@pytest.mark.parametrize(("levels", "told"), [(8, "the bottom"), (9, "max_depth")])
async def test_delegation_goes_8_levels_down(levels, told):
    def pass_on(request):
        last = request.messages[-1]
        return last.results[0].content if last.results else call("below", task="Go")

    agent = Agent(ScriptedModel(["the bottom"]))
    for _ in range(levels):
        below = subagent(agent, name="below", description="Ask.")
        agent = Agent(ScriptedModel(pass_on), tools=[below])
    async with Supervisor() as s:
        assert told in (await s.spawn(agent).ask("Go")).response


@pytest.mark.parametrize("count", [256, 257])
async def test_256_calls_of_a_step_run_at_once_and_the_rest_wait(autojump_clock, count):
    crowd = Crowd()
    results = await answers([call("join", n=n) for n in range(count)], crowd.join)
    assert [result.content for result in results] == [str(n) for n in range(count)]
    assert crowd.most == 256


@pytest.mark.parametrize("count", [256, 257])
@pytest.mark.memory(512)
async def test_256_sync_tools_run_at_once_and_the_rest_wait(count, request):
    usual = threading.stack_size(MIB // 2)  # a stack counts in full, however little of it is used
    request.addfinalizer(lambda: threading.stack_size(usual))
    started, go = [], threading.Event()

    def hold(n: int) -> int:
        started.append(n)
        go.wait()
        return n

    async def watch():
        try:
            await until(lambda: len(started) >= 256)
            await trio.testing.wait_all_tasks_blocked(0.1)
            assert len(started) == 256
        finally:
            go.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        calls = [call(hold, n=n) for n in range(count)]
        results = await answers(calls, hold, limits=Limits(max_parallel_tools=1000))
    assert [result.content for result in results] == [str(n) for n in range(count)]


async def test_a_result_is_cut_at_400_000_characters():
    whole, cut = await answers([call(repeat, times=400_000), call(repeat, times=400_001)], repeat)
    assert whole.content == "é" * 400_000
    assert cut.content == f"{whole.content}\n[Cut here: 1 more characters are not shown.]"


async def test_parallelize_takes_50_items_and_runs_8_at_once(autojump_clock):
    crowd = Crowd()
    calls = [call("join_batch", items=[{"n": n} for n in range(count)]) for count in (50, 51)]
    done, refused = await answers(calls, parallelize(crowd.join))
    assert [item["result"] for item in json.loads(done.content)] == [str(n) for n in range(50)]
    assert refused.is_error and "at most 50, not 51" in refused.content
    assert crowd.most == 8


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (Limits, "timeout"),
        (Limits, "max_parallel_tools"),
        (Budget, "usd"),
        (Budget, "tokens"),
    ],
)
async def test_a_whole_number_in_an_option_may_be_10_to_the_308(kind, name):
    model = ScriptedModel([call(repeat, times=1), "done"])
    model.price = Price(1, 1)
    async with Supervisor() as s:
        options = {kind.__name__.lower(): kind(**{name: 10**308})}
        s.host("lead", lambda id: Agent(model, tools=[repeat], **options))
        result = await s.address("lead", "1").ask("Go", budget=options.get("budget"))
    assert result.response == "done"
    for number in (10**308 + 1, -(10**5000)):  # Python refuses even to print the second
        with raises_code("INVALID_OPTIONS", r"up to 1e\+308"):
            kind(**{name: number})


def test_a_tools_name_has_64_characters():
    assert tool(name="n" * 64)(repeat).name == "n" * 64
    with raises_code("INVALID_OPTIONS", "64"):
        tool(name="n" * 65)(repeat)


async def test_a_models_output_nests_100_levels():
    def ask(levels):
        return generate(ScriptedModel([json.dumps(nested(levels))] * 2), "Go", output=list)

    assert (await ask(100)).response == nested(100)
    assert "more than 100 levels" in (await ask(101)).error.cause


async def test_a_calls_arguments_nest_100_levels():
    async def show(value: list) -> list:
        return value

    fits, too_deep = await answers([call(show, value=nested(n - 1)) for n in (100, 101)], show)
    assert json.loads(fits.content) == nested(99)
    assert too_deep.is_error and "more than 100 levels" in too_deep.content


async def test_a_context_nests_100_levels():
    model = ScriptedModel(["done"])
    assert (await generate(model, "Go", context={"deep": nested(99)})).ok
    with raises_code("INVALID_OPTIONS", "context.*more than 100 levels"):
        await generate(model, "Go", context={"deep": nested(100)})


@pytest.mark.memory(512)
async def test_an_attached_file_has_100_mib(tmp_path):
    (path := tmp_path / "notes.txt").write_bytes(b"x" * 100 * MIB)
    model = ScriptedModel(["done"])
    assert (await generate(model, Instruct("Read", files=[path]))).ok
    assert model.requests[0].messages[0].parts[-1].data.count(b"x") == 100 * MIB
    with path.open("ab") as file:
        file.write(b"x")
    with raises_code("INVALID_OPTIONS", r"notes\.txt.*over 100 MiB"):
        Instruct("Read", files=[path])


def test_an_attached_file_that_never_ends_is_refused():
    with raises_code("INVALID_OPTIONS", "over 100 MiB"):
        Instruct("Read", files=["/dev/zero"])
