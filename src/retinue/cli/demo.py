"""`retinue demo`: a shop's lead and its clerks, in three scenes.

The script stands in for the model alone, and all else is real. Each scene reports what its handles
gave, since `--model` may name a real model, which may do anything.
"""

import re
from typing import Literal, get_args

import click
import trio
from click import style

from retinue import (
    Agent,
    AgentAbortError,
    Event,
    Handle,
    Limits,
    ModelOptions,
    Result,
    Supervisor,
    TextDelta,
    ToolFatalError,
    ToolResult,
    ToolStarted,
    TurnStarted,
    Usage,
    subagent,
)
from retinue.cli.display import narrate
from retinue.cli.exits import Command, Exit, debug_option
from retinue.cli.terminal import as_text, count, excerpt, say
from retinue.models import Model, ModelRequest
from retinue.testing import ScriptedModel, call

_City = Literal["Oslo", "Lima", "Pune"]

_LAMPS = {"Oslo": 12, "Lima": 30, "Pune": 7}
_SECONDS_TO_COUNT = {"Oslo": 0.3, "Lima": 0.6, "Pune": 0.15}
_SECONDS_TO_THINK = 0.2  # This is slow enough to watch.

# These keep a real model that rambles or loops from running up a bill.
_OPTIONS = ModelOptions(max_output_tokens=1024)
_LIMITS = Limits(max_steps=5, timeout=180)


@click.command(cls=Command)
@click.option("--model", metavar="NAME", help="A real model, such as ollama:qwen3.")
@debug_option
def demo(model: str | None) -> Exit:
    """Watch a team fan out, fail and be cleared.

    With no --model, the team runs on a scripted model and needs no key or network.
    """
    return trio.run(_play, model)


async def _play(model: str | None) -> Exit:
    lead = _make_lead(ScriptedModel(_respond) if model is None else model)
    scripted = "a scripted model (no key, no network). --model runs it on a real one."
    async with Supervisor(on_event=narrate) as supervisor:
        scenes = _Scenes(supervisor.spawn(lead))
        say(style("Retinue demo", bold=True) + f", on {as_text(model or scripted)}")
        for title, scene in [
            ("1. A fan-out: the lead gives each clerk a job", scenes.fan_out),
            ("2. A subagent's fatal error ends its parent's turn", scenes.fatal_error),
            ("3. clear() aborts every pending turn", scenes.clear),
        ]:
            say(style(f"\n{title}", bold=True))
            await scene()
            await lead.reset()
    return scenes.status


# The team


async def count_lamps(city: _City) -> int:
    """Count the lamps in one city's warehouse."""
    await trio.sleep(_SECONDS_TO_COUNT[city])
    return _LAMPS[city]


async def pay_invoice(number: int) -> str:
    """Pay an invoice with the shop's card."""
    raise ToolFatalError(f"The bank has frozen the card, so invoice {number} is unpaid.")


def _make_lead(model: Model | str) -> Agent:
    clerk = Agent(
        model,
        name="clerk",
        system="Do the task with your tools, and report in one short sentence.",
        tools=[count_lamps, pay_invoice],
        options=_OPTIONS,
        limits=_LIMITS,
    )
    return Agent(
        model,
        name="lead",
        system="You run a lamp shop. Give each job to a clerk, all at once. Answer briefly.",
        tools=[subagent(clerk, description="Count one city's lamps, or pay one invoice.")],
        options=_OPTIONS,
        limits=_LIMITS,
    )


# What the scripted model says. It stands in for the model alone: all else in the demo is real.


# The scripted model


async def _respond(request: ModelRequest) -> object:
    await trio.sleep(_SECONDS_TO_THINK)
    last = request.messages[-1]
    results = [part.content for part in last.parts if isinstance(part, ToolResult)]
    is_lead = any(tool.name == "clerk" for tool in request.tools)
    if not results:
        return _delegate(last.text) if is_lead else _use_tool(last.text)
    if is_lead:
        return f"We have {sum(map(_number_in, results))} lamps in all."
    return f"{_cities_in(request.messages[0].text)[0]} has {results[0]} lamps."


def _delegate(prompt: str) -> object:
    if "invoice" in prompt:
        return call("clerk", task=prompt)
    counts = [call("clerk", task=f"Count the lamps in {city}.") for city in _cities_in(prompt)]
    return counts or "Yes, and ready for more."


def _use_tool(task: str) -> object:
    if "invoice" in task:
        return call(pay_invoice, number=_number_in(task))
    return call(count_lamps, city=_cities_in(task)[0])


def _cities_in(text: str) -> list[str]:
    return [city for city in get_args(_City) if city in text]


def _number_in(text: str) -> int:
    return int(re.findall(r"\d+", text)[0])


# The scenes


class _Scenes:
    def __init__(self, lead: Agent) -> None:
        self._lead = lead
        self.status = Exit.DONE

    async def fan_out(self) -> None:
        handle = self._send("How many lamps do we have in Oslo, Lima and Pune together?")
        await self._outcome(handle)
        turns = [event async for event in handle.events() if isinstance(event, TurnStarted)]
        clerks = sum(len(turn.path) > 1 for turn in turns)
        if clerks:
            _note(f"{count(clerks, 'clerk')} worked. With the lead: {_spent(handle.usage)}.")
        else:
            _note(f"The model started no clerk, so nothing fanned out: {_spent(handle.usage)}.")

    async def fatal_error(self) -> None:
        if not await self._outcome(self._send("Pay invoice 7.")):
            _note("The model did not try the payment, so there was no fatal error.")

    async def clear(self) -> None:
        prompts = ["Recount the lamps in Oslo and Lima.", "Recount Pune.", "Pay invoice 8."]
        handles = [self._send(prompt) for prompt in prompts]
        async for event in handles[0].events():
            if _is_under_way(event):
                break
        _note(f"lead.clear() aborts {count(self._lead.clear('a change of plan'), 'turn')}.")
        for number, handle in enumerate(handles, 1):
            try:
                await self._outcome(handle)
            except AgentAbortError as error:
                when = f"after {_spent(error.usage)}" if error.turn else "before it started"
                _note(f"Turn {number} raised {type(error).__name__} {when}.")
        _note(f"The lead keeps {count(len(self._lead.messages), 'message')} of history.")
        await self._outcome(self._send("Never mind. Are you still there?"))

    def _send(self, prompt: str) -> Handle[Result[str]]:
        say(f"  {style('>', bold=True)} {prompt}")
        return self._lead.send(prompt)

    async def _outcome(self, handle: Handle[Result[str]]) -> ToolFatalError | None:
        """Wait for a turn, and show a fatal error or an early stop. A failure ends the demo."""
        try:
            result = await handle.result()
        except ToolFatalError as error:
            _show_chain(error)
            return error
        result.unwrap()
        if result.ok and result.stopped:
            _note(f"The turn stopped early: {result.stopped}.")
            self.status = Exit.STOPPED_EARLY
        return None


def _is_under_way(event: Event) -> bool:
    """Whether a clerk is in a tool or, since a real model may call none, text is streaming."""
    return isinstance(event, TextDelta) or (isinstance(event, ToolStarted) and len(event.path) > 1)


def _show_chain(error: ToolFatalError) -> None:
    _note(f"The caller gets {error.name}: {excerpt(error.message)}")
    label = "error"
    link: BaseException | None = error
    while isinstance(link, ToolFatalError):
        own = count(len(link.messages), "message")
        _note(f"{label}: tool {link.tool_name}, its own turn's {own}, {_spent(link.usage)}")
        label, link = f"{label}.__cause__", link.__cause__


def _note(text: str) -> None:
    say(f"  {style('*', fg='magenta', bold=True)} {text}")


def _spent(usage: Usage) -> str:
    return f"{count(usage.requests, 'request')} and {count(usage.total_tokens, 'token')}"
