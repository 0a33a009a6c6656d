"""Wrong options raise at once. Nothing that a model or tool produces spoils a history."""

import dataclasses
import functools

import pytest

import retinue
from retinue import (
    Agent,
    File,
    Instruct,
    Limits,
    Message,
    RetinueError,
    Text,
    Thinking,
    ToolCall,
    ToolRegistry,
    subagent,
)
from retinue.models import ModelResponse
from retinue.testing import ScriptedModel, call
from tests.agents.kit import City, assert_sound, delegate, echo, results, scripted

MODEL = ScriptedModel([])
BAD = "a\ud800b"
UNANSWERED = [Message("assistant", (ToolCall("1", "echo", {}),))]


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Limits(max_steps=0), "max_steps"),
        (lambda: Limits(max_context_tokens=0), "max_context_tokens"),
        (lambda: Limits(max_depth=-1), "max_depth"),
        (lambda: Limits(max_parallel_tools=0), "max_parallel_tools"),
        (lambda: Limits(output_retries=-1), "output_retries"),
        (lambda: Limits(timeout=0), "timeout"),
        (lambda: Agent(None), "model must be"),
        (lambda: Agent("nobody:model"), "nobody"),
        (lambda: Agent(MODEL, system=3), "system"),
        (lambda: Agent(MODEL, limits={}), "limits"),
        (lambda: Agent(MODEL, options={}), "options"),
        (lambda: Agent(MODEL, history=UNANSWERED), "has no result"),
        (lambda: Agent(MODEL, history=["hi"]), "Message"),
        (lambda: Agent(MODEL).send(None), "input"),
        (lambda: Agent(MODEL).send("hi", context={"db": object()}), "context"),
        (lambda: Agent(MODEL).send("hi", options={}), "options"),
        (lambda: Agent(MODEL).send("hi", output={"type": "city"}), "JSON Schema"),
        (lambda: Agent(MODEL).send("hi", output="City"), "not 'City'"),
        (lambda: Agent(MODEL).send("hi", output=City("Oslo", 1)), "not a value of type City"),
        (lambda: Agent(MODEL).send("hi", output=Agent), "output must be"),
        (lambda: Instruct("hi", vars="maybe"), "vars"),
        (lambda: Instruct("hi", files=["no/such/file"]), "Cannot attach"),
        (lambda: subagent("reader", description=""), "takes an agent"),
        (lambda: delegate(lambda: None), "factory"),
        (lambda: delegate(Agent(MODEL), input=int), "Struct"),
    ],
)
def test_an_impossible_option_raises_at_once(make, words):
    with pytest.raises(RetinueError, match=words) as caught:
        make()
    assert caught.value.code == "INVALID_OPTIONS"


def test_tools_and_a_registry_conflict():
    with pytest.raises(RetinueError) as caught:
        Agent(MODEL, tools=[echo], registry=ToolRegistry())
    assert caught.value.code == "TOOL_OPTIONS_CONFLICT"


@pytest.mark.parametrize(
    ("bad_call", "words"),
    [
        (call("ohce"), "Unknown tool 'ohce'. The tools are: echo."),
        (call(""), "Unknown tool"),
        (call(BAD), "Unknown tool"),
        (call("echo", text=3), "Invalid arguments"),
        (call("echo", other=3), "other"),
        (call("echo", text=nested(100_000)), "nested"),
        (call("echo", text=object()), "JSON"),
        (ToolCall("", "echo", [1]), "not a JSON object"),
        (ToolCall("", "echo", {}, malformed=f"cut at {BAD}"), "cut at"),
    ],
    ids=range(9),
)
async def test_a_bad_call_gets_an_error_result_and_the_turn_goes_on(s, bad_call, words):
    agent = s.spawn(scripted([bad_call, call("echo")], "done", tools=[echo]))
    assert (await agent.ask("go")).response == "done"
    bad, good = results(agent.messages)
    assert (bad.is_error, good.is_error) == (True, False)
    assert words in bad.content
    assert_sound(agent.messages)


@pytest.mark.parametrize(
    "step",
    [
        [],
        [Text(BAD), Thinking(BAD)],
        [Text("signed", {"signature": BAD}), Thinking("", {"deep": nested(500)})],
        [ToolCall(BAD, "echo", {"text": BAD}, native={BAD: object()})],
        [File(b"x", BAD, BAD)],
        ModelResponse([Text("hi")], origin=BAD),
        [call("echo", text=nested(depth)) for depth in range(90, 105)],
        [call("echo", text=number) for number in (float("nan"), 10**400, 10**5000)],
    ],
    ids=range(8),
)
async def test_whatever_a_model_says_the_history_can_be_stored(s, step):
    agent = s.spawn(scripted(step, "done", tools=[echo]))
    assert (await agent.ask(BAD)).ok
    assert_sound(agent.messages)


class Markup(str):
    pass


@pytest.mark.parametrize(
    "value",
    [BAD, {BAD: [BAD]}, File(b"x", "text/plain", BAD), nested(100_000), object(), Markup()],
    ids=range(6),
)
async def test_whatever_a_tool_returns_the_history_can_be_stored(s, value):
    async def give() -> object:
        return value

    agent = s.spawn(scripted(call("give"), "done", tools=[give]))
    assert (await agent.ask(Instruct("go", files=[File(b"x", "text/plain", BAD)]))).ok
    assert_sound(agent.messages)


async def test_repeated_call_ids_are_replaced_by_our_own(s):
    twice = [ToolCall("same", "echo", {"text": text}) for text in "ab"]
    agent = s.spawn(scripted(twice, twice, "done", tools=[echo]))
    handle = agent.send("go")
    await handle.result()
    calls = [made for message in agent.messages for made in message.calls]
    assert [made.id for made in calls] == [f"{handle.id}.{n}" for n in (1.1, 1.2, 2.1, 2.2)]
    assert {made.wire_id for made in calls} == {"same"}
    assert [result.content for result in results(agent.messages)] == list("abab")


@pytest.mark.parametrize(
    "misuse",
    [
        lambda config: Agent(ScriptedModel([]), tools=[config]),
        lambda config: Agent(ScriptedModel([]), name=config),
        lambda config: Agent(ScriptedModel([]), compactor=config),
        lambda config: retinue.Hooks(approve=config),
        lambda config: retinue.Limits(max_steps=config),
        lambda config: retinue.Limits(timeout=config),
        lambda config: retinue.Restart(then=config),
        lambda config: retinue.peer(config, description="Ask."),
        lambda config: retinue.subagent(config, description="Ask."),
        lambda config: retinue.tool(lambda: 1, name="one", approval=config),
    ],
)
def test_an_object_in_the_wrong_place_is_named_by_its_type_and_never_shown(misuse):
    with pytest.raises(RetinueError, match="not a value of type dict") as caught:
        misuse({"API_KEY": "hunter2"})
    assert "hunter2" not in str(caught.value)


@dataclasses.dataclass(frozen=True)
class Settings:
    key: str


@pytest.mark.parametrize(
    "misuse",
    [
        lambda agent, settings: agent.send("Hello", output=settings),
        lambda agent, settings: retinue.subagent(agent, description="Ask.", input=settings),
        lambda agent, settings: retinue.subagent(agent, description="Ask.", output=settings),
        lambda agent, settings: retinue.MCP(command=["server"], allow=settings),
        lambda agent, settings: retinue.MCP(command=["server"], cwd=settings),
    ],
)
def test_an_instance_in_the_place_of_a_type_or_a_name_is_never_shown(misuse):
    with pytest.raises(RetinueError, match="not a value of type Settings") as caught:
        misuse(Agent(ScriptedModel([]), name="reader"), Settings("hunter2"))
    assert "hunter2" not in str(caught.value)
