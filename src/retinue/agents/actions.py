"""The records of a workflow's run, and what they add up to. They are a part of the stored format.

An action has one kind of record, which is written anew at each change, so the last one counts.
Signals and the ends of timers are arrivals. Those are recorded by the topmost turn in the order in
which the store took them, which says for good whether a signal came in time.
"""

from collections import deque
from datetime import UTC, datetime
from typing import Annotated, Any, TypeAlias

import msgspec

from retinue.actors.tasks import Signal
from retinue.errors import describe
from retinue.messages.actions import Action, ActionKind, ActionState
from retinue.messages.parts import Message
from retinue.messages.text import from_json
from retinue.packing import Chain, unpack

SIGNAL = "signal-"
"""This begins the id of a signal."""
TIMER = "-timer"
"""This ends the id of an action's request."""

_Time: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=2e11)]  # A `datetime` goes that far.
_Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Record(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    pass


class Left(_Record, frozen=True):
    """What a turn that did not end well has done, so that another can go on from there.

    An agent leaves its messages, and a run its `flow.id`, its actions and its signals. Of an
    address there are only the ids of the `sends` to it, the latest first.
    """

    id: str = ""
    actions: "tuple[Acted, ...]" = ()
    signals: "tuple[Arrived, ...]" = ()
    messages: tuple[Message, ...] = ()
    speaker: str | None = None
    sends: tuple[str, ...] = ()


def left_by_send(id: str, earlier: Left | None) -> Left:
    """The earlier sends still count if this one was aborted before it began."""
    return Left(sends=tuple(dict.fromkeys((id, *(earlier.sends if earlier else ())))))


class Flowing(_Record, frozen=True, tag="flowing"):
    """The turn is a workflow's run. A retry has the `id` of the run that it goes on from."""

    id: str


class Acted(_Record, frozen=True, tag="acted"):
    """An action as it now stands. Times are Unix times.

    `id` is like a tool call's. It stays across a resume, and is new with each further try.
    """

    name: str
    kind: ActionKind
    id: str
    state: ActionState
    started_at: _Time
    ended_at: _Time | None = None
    attempts: _Count = 1
    failures: _Count = 0
    """How many of its retries it has used."""
    until: _Time | None = None
    signal: str | None = None
    rerun: str | None = None
    """As for a tool call."""
    to: str | None = None
    """The id of the address that it asks."""
    value: str | None = None
    """The JSON of its result, or of a map's items."""
    type_name: Any = None
    """What the value's type is called, if no annotation gave that."""
    answer: str | None = None
    """The JSON of an ask's `Result`, without the response."""
    error: Chain | None = None
    item: _Count | None = None
    """The index of the item that a map failed at."""
    left: Left | None = None
    lasted: _Time = 0.0
    """How many seconds the function had been running when this was cancelled."""
    is_raced: bool = False
    """Whether another action of its flow was under way with it."""
    never_ran: bool = False
    """Takes the start back: the function was not entered."""
    is_final: bool = False
    """Whether its failure stands in a retry, since it may have had its effect."""
    is_kept: bool = False
    """Whether it is from the run that this one retries."""

    @property
    def is_open(self) -> bool:
        return self.state == "running" or self.state == "waiting"

    @property
    def timer(self) -> str:
        return self.id + TIMER

    @property
    def size(self) -> int:
        """About how many bytes its outcome has. A failure must not keep its retry from starting."""
        size = _bytes_in(self.value or "") + _bytes_in(self.answer or "")
        if self.error is None or self.is_kept:
            return size
        return size + sum(_bytes_in(str(link.fields.get("message"))) for link in self.error)

    def shown(self) -> Action:
        result = None if self.value is None or self.kind == "map" else from_json(self.value)
        error = describe(unpack(self.error)) if self.error else None
        return Action(
            self.name, self.kind, self.state, self.attempts,
            datetime.fromtimestamp(self.started_at, UTC), _as_time(self.ended_at), result, error,
            self.signal, _as_time(self.until),
        )  # fmt: skip


def _bytes_in(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="replace"))


def _as_time(at: float | None) -> datetime | None:
    return None if at is None else datetime.fromtimestamp(at, UTC)


class Arrived(_Record, frozen=True, tag="arrived"):
    """A signal has come with the JSON of its value, or else the timer with this id has run out.

    A retry also has one with only the id for each signal that was taken, so that its key holds.
    """

    id: str
    signal: str | None = None
    value: str = "null"


class Consumed(_Record, frozen=True, tag="consumed"):
    """A wait has taken the oldest signal of this name."""

    signal: str


class Actions:
    """A run's actions by name. Those that have ended are in the order of their ends."""

    def __init__(self, id: str) -> None:
        self.id = id
        self.by_name: dict[str, Acted] = {}
        self.records = 0
        self.size = 0
        self.places: dict[str, int] = {}
        """Where those ended that were under way together with others."""
        self._opened: dict[str, None] = {}

    def apply(self, record: Acted) -> None:
        name, self.records = record.name, self.records + 1
        earlier = self.by_name.pop(name, None)
        self.by_name[name] = record
        self.size += record.size - (earlier.size if earlier else 0)
        self.places.pop(name, None)
        if record.is_open:
            self._opened.setdefault(name)
        else:
            self._opened.pop(name, None)
            if record.is_raced:
                self.places[name] = self.records

    def still_open(self) -> list[Acted]:
        """The latest comes first, so the actions of a map's items come before the map."""
        return [self.by_name[name] for name in reversed(self._opened)]


class Arrivals:
    """Those that no wait has taken, each with its place in the order, and the waits for them."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}
        """That of each id that has ever come."""
        self._signals: dict[str, deque[Arrived]] = {}
        self._waits: dict[str, dict[int, Signal]] = {}

    def add(self, record: Arrived) -> None:
        self.places[record.id] = len(self.places)
        if record.signal is None:
            self._wake(record.id)
        else:
            self._signals.setdefault(record.signal, deque()).append(record)
            self._wake(record.signal)

    def consume(self, signal: str) -> None:
        self._signals[signal].popleft()
        if not self._signals[signal]:
            del self._signals[signal]

    def oldest(self, signal: str) -> Arrived | None:
        return self._signals[signal][0] if signal in self._signals else None

    def for_retry(self) -> tuple[Arrived, ...]:
        untaken = {arrived.id: arrived for named in self._signals.values() for arrived in named}
        return tuple(untaken.get(id) or Arrived(id) for id in self.places if not id.endswith(TIMER))

    def watch(self, key: str, woken: Signal) -> None:
        """`key` is the name of a signal, or the id of a timer."""
        self._waits.setdefault(key, {})[id(woken)] = woken

    def unwatch(self, key: str, woken: Signal) -> None:
        del self._waits[key][id(woken)]
        if not self._waits[key]:
            del self._waits[key]

    def pass_on(self, signal: str) -> None:
        """A wait has ended, and may have left a signal for another."""
        if signal in self._signals:
            self._wake(signal)

    def _wake(self, key: str) -> None:
        """Wake the wait that has been asleep the longest, since only one can have it."""
        if woken := next(filter(None, self._waits.get(key, {}).values()), None):
            woken.notify()
