"""A conversation's messages: the rules that make them valid, snapshots of them, and turns."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, overload

import msgspec
from msgspec.structs import replace

from retinue.messages.parts import File, Message, Text, Thinking, ToolCall, ToolResult, copy_message
from retinue.messages.text import from_json, to_json

_ENVELOPE = 3  # A message, its parts and a part are the levels around a call's arguments.

_CONTENT_BY_ROLE: dict[str, set[type]] = {"user": {Text, File}, "assistant": {Text, Thinking, File}}

TurnStatus: TypeAlias = Literal["done", "failed", "aborted"]
StopReason: TypeAlias = Literal["max-steps", "token-limit", "max-output", "budget", "stop"]


class Turn(msgspec.Struct, frozen=True, gc=False):
    """One send to an agent: its handle's id, how it ended, and the messages that it added.

    In a result they are the history's own, so copy a call's `arguments` before you edit them.
    """

    id: str
    status: TurnStatus
    messages: tuple[Message, ...]


def copy_turn(turn: Turn) -> Turn:
    return replace(turn, messages=tuple(map(copy_message, turn.messages)))


class Checker:
    """Reads a history in order and keeps the first rule that it breaks.

    Each part suits its message's role, and each tool call has exactly one result, in the tool
    messages that directly follow it.
    """

    __slots__ = ("_count", "_fault", "_open")

    def __init__(self) -> None:
        self._count = 0
        self._fault: str | None = None
        self._open: dict[str, bool] = {}

    def add(self, message: Message) -> None:
        waiting, role = self._open, message.role
        if waiting and role != "tool" and not self._fault:
            self._refuse(f"comes before the result of tool call {min(waiting)!r}")
        for part in message.parts:
            if type(part) is ToolResult and role == "tool":
                if not waiting.pop(part.call_id, False):
                    self._refuse(f"has a result for {part.call_id!r}, and no such call is waiting")
            elif type(part) is ToolCall and role == "assistant":
                if part.id in waiting:
                    self._refuse(f"has two tool calls with the id {part.id!r}")
                waiting[part.id] = True
            elif type(part) not in _CONTENT_BY_ROLE.get(role, ()):
                self._refuse(f"has the role {role!r}, which cannot hold {type(part).__name__}")
        self._count += 1

    @property
    def fault(self) -> str | None:
        if self._fault is None and self._open:
            return f"tool call {min(self._open)!r} has no result"
        return self._fault

    def _refuse(self, reason: str) -> None:
        self._fault = self._fault or f"message {self._count} {reason}"


def checked(messages: Iterable[Message]) -> tuple[Message, ...]:
    """Return a private copy of a history from outside, or raise `ValueError` with its fault."""
    try:
        copies = [
            msgspec.convert(from_json(to_json(item), _ENVELOPE), Message) for item in messages
        ]
    except (TypeError, msgspec.ValidationError) as error:
        raise ValueError(f"it is not a sequence of Message ({error})") from None
    if fault := digest(copies, Checker, Checker).fault:
        raise ValueError(fault)
    return tuple(copies)


class Snapshot(Sequence[Message]):
    """A list that only grows, as it was at one moment. Taking one copies nothing."""

    __slots__ = ("_length", "_messages", "digests")

    def __init__(self, messages: list[Message], digests: dict[Hashable, Any]) -> None:
        self._messages = messages
        self._length = len(messages)
        self.digests = digests

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Message, ...]: ...
    def __getitem__(self, index: int | slice) -> Message | tuple[Message, ...]:
        if isinstance(index, slice):
            return tuple(map(self._at, range(self._length)[index]))
        return self._at(range(self._length)[index])

    def _at(self, position: int) -> Message:
        return self._messages[position]

    def __iter__(self) -> Iterator[Message]:
        return islice(self._messages, self._length)

    def __reversed__(self) -> Iterator[Message]:
        return islice(reversed(self._messages), len(self._messages) - self._length, None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __add__(self, other: Iterable[Message]) -> tuple[Message, ...]:
        return (*self, *other)

    def __radd__(self, other: Iterable[Message]) -> tuple[Message, ...]:
        return (*other, *self)

    def __repr__(self) -> str:
        return repr(tuple(self))


class Draft(Snapshot):
    """A snapshot for user code, which may edit it in place. A message is copied when first read."""

    __slots__ = ("_copies",)

    def __init__(self, source: Snapshot) -> None:
        self._messages, self._length, self.digests = source._messages, len(source), source.digests
        self._copies: dict[int, Message] = {}

    @property
    def is_edited(self) -> bool:
        return any(copy != self._messages[at] for at, copy in self._copies.items())

    def __iter__(self) -> Iterator[Message]:
        return map(self._at, range(self._length))

    def __reversed__(self) -> Iterator[Message]:
        return map(self._at, reversed(range(self._length)))

    def _at(self, position: int) -> Message:
        if position not in self._copies:
            self._copies[position] = copy_message(self._messages[position])
        return self._copies[position]


class _Reader(Protocol):
    def add(self, message: Message) -> None: ...


R = TypeVar("R", bound=_Reader)


def digest(messages: Sequence[Message], key: Hashable, new_reader: Callable[[], R]) -> R:
    """Return a reader that has been given exactly `messages`.

    A conversation keeps its reader under `key`, so that a step pays only for its new messages.
    """
    if type(messages) is not Snapshot and (type(messages) is not Draft or messages.is_edited):
        messages = Snapshot(list(messages), {})
    reader: R
    length = messages._length
    reader, seen = messages.digests.pop(key, (None, -1))
    if not 0 <= seen <= length:
        reader, seen = new_reader(), 0
    for message in messages._messages[seen:length]:
        reader.add(message)
    messages.digests[key] = reader, length
    return reader
