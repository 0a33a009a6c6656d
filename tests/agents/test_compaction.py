import pytest
import trio

from retinue import (
    Agent,
    Budget,
    CompactionFailed,
    Limits,
    Message,
    ModelFailure,
    PromptCompactor,
    RefusalFailure,
    RetinueError,
    Text,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import InOrder, Stalling, aborted, counts, echo, lead_of, requests, texts

OVERFLOW = ModelFailure("prompt is too long: 9 tokens > 8 maximum", "invalid_request_error", 400)
OLD = tuple(
    Message(role, (Text(text),))
    for role, text in [("user", "a" * 400), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
)


async def last_only(messages):
    return messages[-1:]


async def broken(messages):
    raise RetinueError("no luck")


def summarising(model=None, **options):
    model = model or ScriptedModel(lambda _: "GIST")
    return PromptCompactor(model, **{"threshold_tokens": 100, **options})


@pytest.mark.parametrize(("appendix", "quoted"), [(None, ["c"]), (0, []), (200, ["a" * 400, "c"])])
async def test_older_history_becomes_a_summary_and_an_appendix(s, appendix, quoted):
    writer, model = ScriptedModel(["GIST"]), ScriptedModel(["done"])
    compactor = summarising(writer, appendix_tokens=appendix, summary_words=7, prompt="Shorten.")
    result = await s.spawn(Agent(model, compactor=compactor, history=OLD)).ask("new")
    summary, kept = model.requests[0].messages
    assert ("GIST" in summary.parts[0].text, kept.text) == (True, "new")
    assert [part.text for part in summary.parts[2:]] == quoted
    assert writer.requests[0].system == "Shorten.\n\nUse at most 7 words."
    assert counts(result.usage) == requests(2)


@pytest.mark.parametrize("limit", [0, 1])
async def test_a_summary_counts_against_the_budget(s, limit):
    agent = s.spawn(Agent(ScriptedModel([]), compactor=summarising(), history=OLD))
    result = await agent.ask("new", budget=Budget(requests=limit))
    assert (result.stopped, result.usage.requests) == ("budget", limit)


async def test_a_child_at_the_greatest_depth_can_compact(s):
    model = ScriptedModel(["done"])
    child = Agent(model, name="child", compactor=summarising(), history=OLD)
    await s.spawn(lead_of(child, limits=Limits(max_depth=1))).ask("go")
    assert "GIST" in model.requests[0].messages[0].text


async def test_compact_says_whether_anything_changed(s):
    agent = s.spawn(Agent(ScriptedModel([]), compactor=summarising(), history=OLD))
    assert [await agent.compact(), await agent.compact(), len(agent.messages)] == [True, False, 1]
    assert not await s.spawn(Agent(ScriptedModel([]), history=OLD)).compact()


@pytest.mark.parametrize(("keep", "stopped"), [(1, None), (99, "token-limit")])
async def test_a_plain_function_runs_at_the_context_limit(s, keep, stopped):
    model = ScriptedModel([call("echo"), "done"])
    limits = Limits(max_context_tokens=15)
    agent = Agent(model, tools=[echo], limits=limits, compactor=lambda messages: messages[:keep])
    assert (await s.spawn(agent).ask("go")).stopped == stopped


@pytest.mark.parametrize(("second", "ok"), [("done", True), (OVERFLOW, False)])
async def test_an_overflow_is_compacted_and_tried_again_once(s, second, ok):
    model = ScriptedModel([OVERFLOW, second, "never"])
    result = await s.spawn(Agent(model, compactor=last_only, history=OLD)).ask("new")
    assert (result.ok, [len(request.messages) for request in model.requests]) == (ok, [5, 1])


async def test_a_transcript_that_overflows_is_summarised_in_halves(s):
    writer = ScriptedModel([OVERFLOW, "HALF", "WHOLE"])
    agent = s.spawn(Agent(ScriptedModel([]), compactor=summarising(writer), history=OLD))
    assert await agent.compact() and "WHOLE" in agent.messages[0].text
    assert "HALF" in writer.requests[2].messages[0].text


@pytest.mark.parametrize(
    "compactor",
    [
        broken,
        lambda _: None,
        lambda _: "a summary",
        lambda _: [Message("assistant", (call("echo"),))],
        summarising(ScriptedModel(lambda _: RefusalFailure())),
        summarising(ScriptedModel(lambda _: " ")),
    ],
)
async def test_a_failure_changes_nothing_and_raises_only_when_asked_for(s, compactor):
    limits = Limits(max_context_tokens=100)
    agent = s.spawn(Agent(ScriptedModel(["done"]), compactor=compactor, history=OLD, limits=limits))
    with pytest.raises(RetinueError):
        await agent.compact()
    handle = agent.send("new")
    assert sum([isinstance(event, CompactionFailed) async for event in handle.events()]) == 1
    assert ((await handle.result()).response, agent.messages[:4]) == ("done", OLD)


@pytest.mark.parametrize("keep", [0, 2])
async def test_in_mid_turn_the_model_must_be_left_something_to_answer(s, keep):
    model, limits = ScriptedModel(["done"]), Limits(max_context_tokens=100)
    agent = s.spawn(Agent(model, compactor=lambda old: old[:keep], history=OLD, limits=limits))
    handle = agent.send("new")
    assert sum([isinstance(event, CompactionFailed) async for event in handle.events()]) == 1
    assert model.requests[0].messages[-1].text == "new"
    assert (await agent.compact(), agent.messages) == (True, OLD[:keep])


def test_what_cannot_be_a_compactor_is_refused_at_once():
    async def window(messages):
        return messages

    window.threshold_tokens = "100"
    for compactor, said in [("x", "function"), (PromptCompactor, "function"), (window, "whole")]:
        with pytest.raises(RetinueError, match=said):
            Agent(ScriptedModel([]), compactor=compactor)


async def test_a_cancel_while_compacting_keeps_the_history_and_the_usage(s, autojump_clock):
    agent = s.spawn(Agent(ScriptedModel([]), compactor=summarising(Stalling()), history=OLD))
    handle = agent.send("new")
    await trio.sleep(1)
    handle.cancel()
    assert ((await aborted(handle)).usage.input_tokens, agent.messages[:-1]) == (7, OLD)


@pytest.mark.parametrize("interrupt", [False, True])
@pytest.mark.parametrize("threshold", [100, 10_000])
async def test_a_steer_while_compacting_is_delivered_once(s, autojump_clock, interrupt, threshold):
    async def gist(_):
        await trio.sleep(2)
        return "GIST"

    model = ScriptedModel(lambda request: OVERFLOW if len(request.messages) > 4 else "done")
    compactor = summarising(InOrder(*[ScriptedModel(gist)] * 2), threshold_tokens=threshold)
    agent = s.spawn(Agent(model, compactor=compactor, history=OLD))
    agent.send("new")
    await trio.sleep(1)
    assert (await agent.steer("also", interrupt=interrupt).result()).unwrap() == "done"
    assert texts(agent.messages)[1:] == ["new", "also"]


async def test_a_missing_key_for_the_summary_is_found_at_spawn(s, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    with pytest.raises(RetinueError, match="ANTHROPIC_API_KEY"):
        s.spawn(Agent(ScriptedModel([]), compactor=summarising("anthropic:claude-haiku-4-5")))


@pytest.mark.parametrize(
    "options", [{"threshold_tokens": 0}, {"summary_words": 0}, {"appendix_tokens": -1}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(RetinueError) as caught:
        summarising(**options)
    assert caught.value.code == "INVALID_OPTIONS"
