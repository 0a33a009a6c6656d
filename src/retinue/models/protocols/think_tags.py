"""Thinking that comes in the text, between `<think>` tags, from a server that does not parse it."""

from collections.abc import Callable, Sequence

from retinue.messages.parts import Part, Text, Thinking
from retinue.messages.text import from_json

OPENING, CLOSING = "<think>", "</think>"


class Sorter:
    """Sorts pieces of text into thinking and answer, wherever the pieces split a tag.

    Only tags at the start count, so an answer may speak of them. With `opened`, the text starts as
    thinking even with no tag, as it does where a server's template has written the opening one.
    """

    def __init__(
        self, think: Callable[[str], None], say: Callable[[str], None], *, opened: bool = False
    ) -> None:
        self._think, self._say = think, say
        self.opened = opened
        self._has_thought = False
        self._blanks: list[str] = []
        self._held = ""  # what may be the start of a tag
        self._state: Callable[[str, int], int] | None = self._at_start

    def add(self, piece: str) -> None:
        text, self._held, start = self._held + piece, "", 0
        while self._state is not None and start < len(text):
            start = self._state(text, start)
        if start < len(text):
            self._say(text[start:])

    def finish(self) -> None:
        if self._state == self._inside:
            self._think(self._held)
        elif self._state is not None:
            self._say("".join(self._blanks) + self._held)

    def _at_start(self, text: str, start: int) -> int:
        if text[start].isspace():
            if not self._has_thought:
                self._blanks.append(text[start])
            return start + 1
        head = text[start : start + len(OPENING)]
        if head != OPENING and OPENING.startswith(head):
            self._held = head
            return len(text)
        if head == OPENING or (self.opened and not self._has_thought):
            self._state, self._has_thought = self._inside, True
            self._blanks.clear()
            return start + len(OPENING) if head == OPENING else start
        self._state = None
        self._say("".join(self._blanks) + text[start:])
        return len(text)

    def _inside(self, text: str, start: int) -> int:
        if (end := text.find(CLOSING, start)) >= 0:
            self._think(text[start:end])
            self._state = self._at_start
            return end + len(CLOSING)
        end = text.rfind("<", start)
        if end < 0 or not CLOSING.startswith(text[end:]):
            end = len(text)
        self._think(text[start:end])
        self._held = text[end:]
        return len(text)


def was_opened(text: str) -> bool:
    """Whether `text` closes a tag that it never opened, and does not just mention one."""
    before, closing, after = text.partition(CLOSING)
    if not closing or OPENING in before:
        return False
    if before.count("`") % 2 and "`" in after:
        return False
    if before.endswith((" ", "'", '"', "(")) and not after.startswith("\n"):
        return False
    try:
        from_json(text)
    except ValueError:
        return True
    return False


def sorted_parts(parts: Sequence[Part], *, opened: bool) -> list[Part]:
    """The parts of a reply, with any tagged thinking as a part of its own."""
    thought: list[str] = []
    said: list[str] = []
    sorter = Sorter(thought.append, said.append, opened=opened)
    last = max((at for at, part in enumerate(parts) if type(part) is Text), default=0)
    result: list[Part] = []
    for at, part in enumerate(parts):
        if type(part) is not Text:
            result.append(part)
            continue
        sorter.add(part.text)
        if at == last:
            sorter.finish()
        if (thinking := "".join(thought)).strip():
            result.append(Thinking(thinking, {"tagged": True}))
        if (text := "".join(said)) or part.native:
            result.append(Text(text, part.native))
        thought.clear()
        said.clear()
    return result
