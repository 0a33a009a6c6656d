"""What a conversation asks of its display, and the displays that need no terminal."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from retinue.cli.narration import narrate
from retinue.cli.terminal import as_prose, say, say_json
from retinue.messages.events import Event, StepCompleted, TextDelta
from retinue.messages.parts import Message


class View:
    """Shows one turn. This one shows nothing."""

    is_exact = False  # or else paths come without the conversation's id

    def show(self, event: Event) -> None:
        """Take the turn's next event."""

    async def animate(self) -> None:
        """Keep the screen up to date, until cancelled."""

    def paused(self) -> AbstractContextManager[None]:
        """Leave the screen to someone else."""
        return nullcontext()

    def close(self) -> None:
        """The turn is over."""


class EventLines(View):
    """Each event on stdout, as a line of JSON."""

    is_exact = True

    def show(self, event: Event) -> None:
        say_json(event)


class Narration(View):
    """A line on stderr for each event, but not for the answer, which is printed whole."""

    def __init__(self) -> None:
        self._held: list[Event] | None = None

    def show(self, event: Event) -> None:
        if self._held is not None:
            self._held.append(event)
        elif not (isinstance(event, StepCompleted) and is_main(event) and not event.message.calls):
            narrate(event, err=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        held = self._held = []
        try:
            yield
        finally:
            self._held = None
            for event in held:
                self.show(event)


class PlainChat(Narration):
    """The main agent's words go to stdout as they come."""

    def __init__(self) -> None:
        super().__init__()
        self._said: list[str] = []

    def show(self, event: Event) -> None:
        match event:
            case TextDelta(text=text) if is_main(event):
                self._say(text)
            case StepCompleted(message=message) if is_main(event):
                self._say(unsaid(message, self._said))
                self.close()
            case _:
                super().show(event)

    def _say(self, text: str) -> None:
        self._said.append(text)
        say(as_prose(text), end="")

    def close(self) -> None:
        if any(self._said):
            say()
        self._said = []


def is_main(event: Event) -> bool:
    return len(event.path) == 1


def unsaid(message: Message, deltas: list[str]) -> str:
    """Deltas from another process can be lost. If some were, this is the whole text again."""
    said = "".join(deltas)
    return message.text[len(said) :] if message.text.startswith(said) else f"\n\n{message.text}"
