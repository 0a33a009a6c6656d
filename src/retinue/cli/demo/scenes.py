"""The demo's scenes. Each reports what its handles gave, since a real model may do anything."""

from click import style

from retinue import (
    Agent,
    AgentAbortError,
    Event,
    Handle,
    Result,
    Supervisor,
    TextDelta,
    ToolFatalError,
    ToolStarted,
    TurnStarted,
    Usage,
)
from retinue.cli.demo import script
from retinue.cli.demo.team import make_lead
from retinue.cli.exits import Exit
from retinue.cli.figures import count
from retinue.cli.narration import narrate
from retinue.cli.terminal import as_text, excerpt, say
from retinue.testing import ScriptedModel


async def play(model: str | None) -> Exit:
    lead = make_lead(ScriptedModel(script.reply) if model is None else model)
    async with Supervisor(on_event=narrate) as supervisor:
        demo = _Demo(supervisor.spawn(lead))
        say(style("Retinue demo", bold=True) + f", on {_describe(model)}")
        for title, scene in [
            ("1. A fan-out: the lead gives each clerk a job", demo.fan_out),
            ("2. A subagent's fatal error ends its parent's turn", demo.fatal_error),
            ("3. clear() aborts every pending turn", demo.clear),
        ]:
            say(style(f"\n{title}", bold=True))
            await scene()
            await lead.reset()
    return demo.status


def _describe(model: str | None) -> str:
    if model is None:
        return "a scripted model (no key, no network). --model runs it on a real one."
    return as_text(model)


class _Demo:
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
    """A clerk is in a tool or, since a real model may call none, a model is in mid-sentence."""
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
