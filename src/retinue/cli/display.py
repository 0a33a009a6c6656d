"""How a turn is shown: the `Display` interface, and the displays that print plain lines.

`Canvas` is here too, for whatever redraws a terminal.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import trio
from click import style
from rich.console import Console, RenderableType
from rich.live import Live

from retinue.cli.terminal import as_prose, excerpt, moment, note, say, say_json
from retinue.messages.actions import Action, ActionState
from retinue.messages.events import (
    ACTION_EVENTS,
    ActionFinished,
    ActionRetried,
    ActionStarted,
    ActorCrashed,
    Compacted,
    Event,
    HandedOff,
    RequestRetried,
    StepCompleted,
    TextDelta,
    ToolFinished,
    ToolStarted,
    TurnEnded,
)
from retinue.messages.parts import Message
from retinue.messages.text import to_json

_NAME_COLUMN = 12

# A run may have a million actions. Past this many lines in a period, they are only counted.
_ACTION_LINES = 60
_FAILURE_LINES = 10
_PERIOD_SECONDS = 10.0

ACTION_COLOURS: dict[ActionState, str] = {
    "running": "cyan", "waiting": "yellow", "done": "green", "failed": "red", "unknown": "red",
    "cancelled": "yellow",
}  # fmt: skip


class Display:
    """Shows one turn. This base class shows nothing."""

    shows_ids = False
    """Whether the names in an event's path keep the conversation's id."""

    def show(self, event: Event) -> None:
        """Take the turn's next event."""

    async def animate(self) -> None:
        """Keep the screen up to date, until cancelled."""

    def paused(self) -> AbstractContextManager[None]:
        """Print and draw nothing within the block, so that something else can use the screen."""
        return nullcontext()

    def close(self) -> None:
        """Finish, since the turn is over."""


class EventLines(Display):
    """Prints each event on stdout, as a line of JSON."""

    shows_ids = True

    def show(self, event: Event) -> None:
        say_json(event)


class Narration(Display):
    """Prints a line on stderr for each event, except the answer, which the command prints whole."""

    def __init__(self) -> None:
        self._held: list[Event] | None = None  # the events that came during a pause
        self._lines = Counter[bool]()  # those of this period, by whether they tell of a failure
        self._unshown = Counter[str]()
        self._period_ends = 0.0

    def show(self, event: Event) -> None:
        if self._held is not None:
            self._held.append(event)
        elif isinstance(event, ACTION_EVENTS):
            self._show_action(event, event.action)
        elif not (isinstance(event, StepCompleted) and is_main(event) and not event.message.calls):
            narrate(event, err=True)

    def _show_action(self, event: Event, action: Action) -> None:
        if (now := trio.current_time()) >= self._period_ends:
            is_flood = self._lines[False] > _ACTION_LINES * 2
            self._count_unshown()
            self._lines = Counter({False: _ACTION_LINES if is_flood else 0})
            self._period_ends = now + _PERIOD_SECONDS
        has_failed = action.error is not None
        self._lines[has_failed] += 1
        if self._lines[has_failed] <= (_FAILURE_LINES if has_failed else _ACTION_LINES):
            narrate(event, err=True)
        elif isinstance(event, ActionFinished):
            self._unshown[action.state] += 1

    def _count_unshown(self) -> None:
        if self._unshown:
            note(f"  and {self._unshown.total():,} more: {tally(self._unshown)}")
            self._unshown.clear()

    def close(self) -> None:
        self._count_unshown()

    @contextmanager
    def paused(self) -> Iterator[None]:
        outer, held = self._held, list[Event]()
        self._held = held
        try:
            yield
        finally:
            self._held = outer
            for event in held:
                self.show(event)


class PlainChat(Narration):
    """Also prints the main agent's text on stdout, as it comes."""

    def __init__(self) -> None:
        super().__init__()
        self._said: list[str] = []

    def show(self, event: Event) -> None:
        match event:
            case TextDelta(text=text) if is_main(event):
                super().close()
                self._say(text)
            case StepCompleted(message=message) if is_main(event):
                self._say(remaining_text(message, self._said))
                self.close()
            case _:
                super().show(event)

    def _say(self, text: str) -> None:
        self._said.append(text)
        say(as_prose(text), end="")

    def close(self) -> None:
        super().close()
        if any(self._said):
            say()
        self._said = []


def is_main(event: Event) -> bool:
    return len(event.path) == 1


def remaining_text(message: Message, deltas: list[str]) -> str:
    """The text that the deltas left out, or all of it if another process's deltas have a gap."""
    said = "".join(deltas)
    return message.text[len(said) :] if message.text.startswith(said) else f"\n\n{message.text}"


def tally(states: Counter[Any]) -> str:
    return ", ".join(f"{number:,} {state}" for state, number in states.most_common())


def action_detail(action: Action) -> str:
    """What an action waits for, or why it failed. It is not yet safe to show."""
    until = f"until {moment(action.until)}" if action.until else ""
    if action.state == "waiting" and action.signal is not None:
        return f"for the signal {action.signal} {until}".rstrip()
    error = str(action.error["message"]) if action.error else ""
    error = error.removeprefix(f"The action {action.name!r} ").removeprefix("failed with ")
    return ", after ".join(filter(None, [until, error])) if action.state == "waiting" else error


def narrate(event: Event, *, err: bool = False) -> None:
    """Print an event under its agent's name, indented by that agent's depth."""
    if described := _describe(event):
        verb, colour, detail = described
        name = "  " * (len(event.path) - 1) + excerpt(event.path[-1])
        line = f"  {name:{_NAME_COLUMN}} {style(f'{verb:7}', fg=colour)} {excerpt(detail)}"
        say(line.rstrip(), err=err)


def _describe(event: Event) -> tuple[str, str, str] | None:
    """A verb, its colour and the rest of the line, for the events that deserve one."""
    match event:
        case StepCompleted(message=message) if message.text.strip():
            return "says", "green", message.text
        case ToolStarted(call=call):
            arguments = ", ".join(f"{key}={to_json(item)}" for key, item in call.arguments.items())
            return "calls", "cyan", f"{call.name}({arguments})"
        case ToolFinished(result=result) if result.is_error:
            return "error", "red", f"{result.name}: {result.content}"
        case ToolFinished(result=result):
            return "gets", "blue", result.content
        case RequestRetried(failure=failure, delay=delay):
            return "retries", "yellow", f"in {delay:.1f} s: {failure.message}"
        case ActionStarted(action=it) | ActionRetried(action=it) | ActionFinished(action=it):
            verb = {"running": "starts", "waiting": "waits"}.get(it.state, it.state)
            return verb, ACTION_COLOURS[it.state], f"{it.name}: {action_detail(it)}".rstrip(": ")
        case HandedOff(to=to):
            return "yields", "magenta", f"to {to}"
        case Compacted(left_out=names) if names:
            return "omits", "magenta", f"what the model would not take: {', '.join(names)}"
        case Compacted(before=before, after=after):
            return "shrinks", "magenta", f"its history from {before} messages to {after}"
        case ActorCrashed(error=error):
            return "crashed", "red", f"{error['name']}: {error['message']}"
        case TurnEnded(status=status) if status != "done":
            return status, "red" if status == "failed" else "yellow", ""
    return None


class Canvas:
    """The lines at the foot of stderr that are redrawn. Do not draw while it `is_paused`."""

    def __init__(self) -> None:
        self.console = Console(stderr=True)
        self._live: Live | None = None
        self._pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def draw(self, frame: RenderableType) -> None:
        if self._live is None:
            self._live = Live(
                console=self.console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(frame, refresh=True)

    def erase(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the screen to something else within the block."""
        self.erase()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
