"""Small tools and models that many tests share."""

import anyio
import msgspec
import pytest

from retinue import Agent, AgentAbortError, Message, ToolResult, Usage, subagent, tool
from retinue.models import Model
from retinue.testing import ScriptedModel, call


class City(msgspec.Struct):
    name: str
    population: int


async def echo(text: str = "echo") -> str:
    return text


async def nap(seconds: float) -> str:
    await anyio.sleep(seconds)
    return f"slept {seconds:g}"


def raising(error, name="fail", after=0):
    async def fail() -> str:
        await anyio.sleep(after)
        raise error

    fail.__name__ = name
    return fail


def scripted(*replies, name="agent", **options):
    """An agent whose every turn gives these replies, so that it also serves as a template."""

    def reply(request):
        last_input = max(i for i, m in enumerate(request.messages) if m.role == "user")
        step = replies[sum(m.role == "assistant" for m in request.messages[last_input:])]
        if isinstance(step, Exception):
            raise step
        return step

    return Agent(ScriptedModel(reply), name=name, **options)


def delegate(child, **options):
    return subagent(child, description="Do a task.", **options)


def lead_of(child, name="lead", **options):
    return scripted(
        call(child.name, task="go"), "done", name=name, tools=[delegate(child)], **options
    )


class Stalling(Model):
    """Streams its deltas and reports some usage, then never finishes."""

    def __init__(self, *deltas):
        self.deltas = deltas

    async def respond(self, request, stream):
        stream.report_usage(Usage(input_tokens=7, output_tokens=len(self.deltas)))
        for delta in self.deltas:
            stream.text(delta)
        await anyio.sleep_forever()


class InOrder(Model):
    """Gives each request to the next of its models."""

    def __init__(self, *models):
        self.models = iter(models)

    async def respond(self, request, stream):
        return await next(self.models).respond(request, stream)


def results(messages):
    return [part for m in messages for part in m.parts if isinstance(part, ToolResult)]


def roles(messages):
    return [message.role for message in messages]


def counts(usage):
    return usage.requests, usage.input_tokens, usage.output_tokens


def requests(n):
    """The `counts` of that many scripted requests."""
    return n, 10 * n, 5 * n


def assert_sound(messages):
    """The history can be stored, read back and given to a new agent, which checks its pairing."""
    stored = msgspec.json.decode(msgspec.json.encode(messages), type=tuple[Message, ...])
    assert Agent(ScriptedModel([]), history=stored).messages == messages


def outcomes(messages):
    return [(result.content, result.is_error) for result in results(messages)]


def texts(messages):
    """What the user said."""
    return [message.text for message in messages if message.role == "user"]


def guarded(paid, approval=True):
    """A tool that needs approval, and notes each run in `paid`."""

    @tool(approval=approval)
    async def pay(amount: int = 1) -> str:
        paid.append(amount)
        return f"paid {amount}"

    return pay


def batch(name, *items):
    return call(f"{name}_batch", items=list(items))


async def aborted(handle):
    with pytest.raises(AgentAbortError) as caught:
        await handle.result()
    return caught.value
