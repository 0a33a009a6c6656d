"""Everything that can be asked of a store, and what it answers.

An `agent` is the ASCII name of one hosted conversation, and `kind` that of the group whose workers
can run it. Each send is a `handle` in the agent's inbox. A worker claims one turn at a time, under
a lease that every later write must show.

An agent that has work waits in its kind's queue, or in `KIND@PLACE` if only some of those workers
can run its next turn. That is only a hint, so whoever claims the turn must check. An agent with no
live lease goes back to its kind's queue when a turn settles, and with each send or abort.

The class names of the operations and the notices are their tags, in lower case. Valkey's script
finds an operation by its tag, and workers of different releases read each other's notices. So these
classes and their fields must keep their names.
"""

from typing import ClassVar, Generic, Literal, TypeAlias, TypeVar

import msgspec

R = TypeVar("R")

State: TypeAlias = Literal["queued", "running", "done", "failed", "aborted"]

INBOX_CAPACITY = 65_536
RECENT_AGENTS = 2000
PAST_EVERY_EVENT = 2**31  # A `Read` from here on gives the outcome alone.

# A batch or a claim takes no more once it has this much. A server refuses a request of 512 MiB,
# and no lease is renewed while a batch is under way.
BATCH_BYTES = 8 * 2**20


class _Data(msgspec.Struct, frozen=True):
    pass


class Op(_Data, Generic[R], frozen=True, tag_field="op", tag=str.lower):
    """An operation whose answer is an `R`."""

    @property
    def size(self) -> int:
        """Roughly how many bytes it carries."""
        return 0


class Lease(_Data, frozen=True):
    """The right to run `handle`. No token is ever given out twice."""

    agent: str
    handle: str
    token: int


class Control(_Data, frozen=True):
    """A message to a running turn, which passes the queue. A second with the same id is dropped."""

    id: str
    data: bytes


class Edge(_Data, frozen=True):
    """A wait by the turn that holds `lease`. It lasts until `Unwait`, or the end of the lease."""

    id: str
    lease: Lease


# The operations that any process makes, each after the type of its answer


class Posted(_Data, frozen=True):
    """Only `"new"` and `"again"` queued anything. `"stale"` means that the sender's lease is lost.

    `cycle` lists the agents of a deadlock, the waiter first. `running` took the control.
    """

    status: Literal["new", "again", "known", "conflict", "full", "deadlock", "stale"]
    cycle: list[str] = []
    running: str | None = None


class Post(Op[Posted], frozen=True):
    """Put a send in an inbox, unless the handle exists, and have this process notified of it.

    An existing handle with another `fingerprint` is a conflict. With `waiter`, the wait is added
    too, and the handle is aborted if that turn settles first. With `control`, a new handle's
    control also goes to the running turn, as by `Tell`. `bounded` applies `INBOX_CAPACITY`.

    With `repeats`, a handle that was settled with `again` loses its outcome and events, and is
    queued anew. `kind` is the queue that an idle agent joins.
    """

    agent: str
    kind: str
    handle: str
    payload: bytes
    fingerprint: str
    bounded: bool = True
    waiter: Edge | None = None
    control: Control | None = None
    repeats: bool = False

    @property
    def size(self) -> int:
        return len(self.payload)


class Wait(Op[list[str]], frozen=True):
    """Add a wait for `handle`, unless it closes a cycle, whose agents are then the answer."""

    waiter: Edge
    handle: str


class Unwait(Op[None], frozen=True):
    """Remove a wait."""

    waiter: Edge


class Status(_Data, frozen=True):
    """A handle as it is now. It has an `outcome` once it has settled."""

    agent: str
    state: State
    events: list[bytes]
    outcome: bytes | None = None


class Read(Op[Status | None], frozen=True):
    """A handle with its events from number `since` on. This process is notified of the rest."""

    handle: str
    since: int = 0


class Abort(Op[list[str]], frozen=True):
    """Abort one of an agent's handles, or all. Answers with those that were not aborted before.

    A queued one settles now, with `reason` as its outcome. A running one gets `reason` as the
    control `ABORT`. An abort that the store makes by itself has an empty reason.
    """

    ABORT: ClassVar[str] = "abort"

    agent: str
    handle: str | None
    reason: bytes


class Tell(Op[str | None], frozen=True):
    """Give a control to the running turn, unless it is being aborted. Answers with its handle."""

    agent: str
    control: Control


class Pending(Op[list[bytes]], frozen=True):
    """The approval requests that wait and hold the bytes `containing`, oldest first.

    With `ids`, only those are read.
    """

    ids: list[str] | None = None
    containing: bytes = b""


class Running(Op[str | None], frozen=True):
    """The handle of the agent's turn that has been claimed and has not settled."""

    agent: str


class Decide(Op[bool], frozen=True):
    """Remove the approval request with the control's id, and give its turn the control."""

    control: Control


class Activity(_Data, frozen=True):
    """An agent's newest send and its state, the length of its inbox, and its running turn."""

    agent: str
    latest: str
    state: State
    queued: int
    running: str | None = None


class Recent(Op[list[Activity]], frozen=True):
    """Up to `RECENT_AGENTS` agents, the one that was last sent to first.

    It may leave out one whose sends have expired, or lie behind many thousands of newer ones.
    """


class Entries(_Data, frozen=True):
    """A part of a journal. Positions from another `generation` do not apply to it."""

    generation: int
    entries: list[bytes]


class ReadJournal(Op[Entries], frozen=True):
    """An agent's journal from position `since` on. The generation of one that is absent is 0."""

    agent: str
    since: int = 0


class Delete(Op[None], frozen=True):
    """Abort an agent's handles at once, end its lease, and remove all that is stored of it."""

    agent: str


# The operations that a worker makes on the turns that it runs


class Claimed(_Data, frozen=True):
    """A turn to run. `crashed` says that its last lease ran out in the hands of another process.

    The journal has `length` entries. Its `generation` is the token of the lease that began or
    last rewrote it. `again` is that of the settlement before the handle was queued anew.

    With `is_own`, only `lease` means anything. It ran out in the hands of this same process, which
    may still be running the turn, so it was extended and nothing else has changed.
    """

    lease: Lease
    payload: bytes
    crashed: bool
    generation: int
    length: int
    notes: list[bytes]
    controls: list[Control]
    again: bytes | None = None
    is_own: bool = False


class Claim(Op[list[Claimed]], frozen=True):
    """Lease up to `count` agents that have work and no owner, and start or resume their turns.

    Those whose lease ran out come first, so that a backlog does not delay a resume, and then those
    that have waited longest. A turn that is resumed has lost its waits. Fewer are leased if their
    payloads reach `BATCH_BYTES`. If the store's clock has stepped back, no lease outlasts its own
    length from now.
    """

    kind: str
    count: int


class Backlog(Op[bool], frozen=True):
    """Whether a send waits for a worker in one of these queues, or in this agent's inbox."""

    queues: list[str]
    agent: str


class Renew(Op[list[Control] | None], frozen=True):
    """Extend a lease. Answers with the turn's controls, or `None` if the lease is lost."""

    lease: Lease


class GiveUp(Op[None], frozen=True):
    """Give a lease back. If its turn has passed to another process, add `note` to that turn."""

    lease: Lease
    note: bytes


class Settlement(_Data, frozen=True):
    """Ends a turn and its lease. With `rewrite`, that entry replaces the whole journal.

    The turn's payload, notes, controls, approvals and waits go. Its outcome and events expire.
    With `again`, a `Post` that `repeats` may run it once more.
    """

    state: State
    outcome: bytes
    rewrite: bytes | None = None
    again: bytes | None = None


class Write(Op[bool], frozen=True):
    """All that a turn has to store. Answers `False`, and does nothing, if the lease is lost.

    `entry` goes to the journal and `note` to the turn's notes. `live` is passed to the watchers
    and not kept. `asked` adds approval requests (unless the turn is being aborted), and
    `withdrawn` removes them. Each of `absorbed` is a control that has been acted on: it goes, and
    the queued handle with its id settles as done, with its data as the outcome. `release` gives
    the lease back, so that the turn can be claimed at once, from `queue` if that is given. Any
    other write keeps the lease from running out just after it.

    A write says where it expects to land, and is refused likewise anywhere else: `position` is
    the journal's length, and `serial` the number of writes made under this lease. A store that
    can lose its last writes or a reply must count those. It answers a repeat of the last with
    `True`, and does nothing.
    """

    lease: Lease
    entry: bytes | None = None
    note: bytes | None = None
    events: list[bytes] = []
    live: bytes | None = None
    asked: list[Control] = []
    withdrawn: list[str] = []
    absorbed: list[Control] = []
    settlement: Settlement | None = None
    release: bool = False
    queue: str | None = None
    position: int | None = None
    serial: int | None = None

    @property
    def size(self) -> int:
        end = self.settlement
        parts = (self.entry, self.note, self.live, end and end.outcome, end and end.rewrite)
        return sum(len(part) for part in (*parts, *self.events) if part)


# Notices


class _Notice(_Data, frozen=True, tag_field="notice", tag=str.lower):
    pass


class Changed(_Notice, frozen=True):
    """To a handle's watchers, when it settles or `live` is written. It had `position` events."""

    handle: str
    state: State
    position: int
    live: bytes | None = None
    outcome: bytes | None = None


class Told(_Notice, frozen=True):
    """To a turn's owner: it has a new control, or has lost its lease to `Delete`."""

    agent: str


class Ready(_Notice, frozen=True):
    """To every process: there may be an agent to claim."""


class Missed(_Notice, frozen=True):
    """Notices or writes may have been lost, so whatever was read should be read again."""


Notice: TypeAlias = Changed | Told | Ready | Missed
