"""What the calls of a hosted turn leave behind when they are cut short, and how that is ended.

A call that is running unwinds by itself. But after a resume a call may be cut before it is taken up
again, and then its subagent is only records, and its peer goes on. Both are ended from records,
with no code of the user's, and give the events and usage that they would have given (G2, G5).

In either case an answer may have reached the store before its request was withdrawn. Its giver was
told that it won, so it is read before the call gets a result.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import attrs
from msgspec.structs import replace

from retinue.actors.mailbox import CALLER_CANCELLED, Caller, Job
from retinue.agents import records
from retinue.agents.actions import Left, left_by_send
from retinue.agents.answers import Answer
from retinue.agents.approvals import decision_event, unreported
from retinue.agents.endings import Cut, close_turn
from retinue.agents.later import drop_if_misshapen
from retinue.agents.records import CallStarted, Conversation, Record
from retinue.durable.asker import Asker, add_spending, peer_send_id
from retinue.durable.formats import Charged, Outcome, corrupt, read_events, read_outcome
from retinue.durable.handles import RemoteJob, Tracker
from retinue.durable.journal import Account, StoredJournal, is_within
from retinue.durable.leases import read_leased
from retinue.errors import RetinueError
from retinue.messages.events import Event, TurnEnded
from retinue.messages.history import Turn, TurnStatus
from retinue.pauses import Patience
from retinue.stores.ops import Read, State

_ABORTED = Cut.because("The turn was aborted")


@attrs.frozen
class RecordedTurn:
    """A turn that has begun and not ended, as its records have it. It is a `Recorder`."""

    journal: StoredJournal
    conversation: Conversation
    id: str
    path: tuple[str, ...]
    call_id: str | None
    emit: Callable[[Event], None]
    parent: "RecordedTurn | None" = None

    @property
    def answers(self) -> Mapping[str, Answer]:
        return self.journal.answers

    def commit(self, record: Record) -> None:
        self.conversation.apply(record)
        self.journal.append(self.id, record)

    def report(self, kind: Callable[..., Event], subject: object) -> None:
        self.emit(kind(self.path, self.call_id, subject))

    def close(self, status: TurnStatus, cut: Cut) -> Turn:
        turn = close_turn(self, status, cut)
        self.emit(TurnEnded(self.path, self.call_id, self.id, status, self.journal.spent(self.id)))
        return turn

    def subagent_of(self, call_id: str) -> "RecordedTurn | None":
        """Its turn, unless that has been taken up again. One that has ended has no `turn_id`."""
        id, conversation = f"{call_id}-1", Conversation(())
        if not (recorded := list(self.journal.replay(id))):
            return None
        for record in recorded:
            if not isinstance(record, records.Settled):
                conversation.apply(record)
        if any(isinstance(each, records.Settled) for each in recorded):
            conversation.apply(records.Settled("aborted"))  # Its parent never had the result.
        if (name := self.journal.notes.names.get(call_id)) is None:
            raise corrupt("a subagent has no name")
        path = (*self.path, name)
        return RecordedTurn(self.journal, conversation, id, path, call_id, self.emit, self)


class Remains:
    """Those of one call of `top`, or of all. `job` is that turn's, if an agent has taken it."""

    def __init__(self, top: RecordedTurn, call_id: str | None, job: Job | None) -> None:
        self._journal = journal = top.journal
        self._top, self._job = top, job
        self._within = call_id or journal.stem(top.id)
        self._peers: list[tuple[RecordedTurn, str]] = []  # Each is an asker and the id of its call.
        self._left: dict[str, Callable[[Left | None], Left | None]] = {}  # These are by call id.
        self._turns = list(self._search(top))
        journal.withdraw_within(self._within)
        self.has_requests = not journal.closing.isdisjoint(journal.ids_within(self._within))
        """If so, store the batch and read the controls before `close`."""

    def _calls_of(self, turn: RecordedTurn) -> dict[str, CallStarted]:
        """Those that are to end. An action has no items, and a run may have very many under way."""
        progress, within = turn.conversation.progress, self._within
        if progress.actions and not is_within(self._journal.stem(turn.id), within):
            return {within: progress.running[within]} if within in progress.running else {}
        return {id: started for id, started in progress.running.items() if is_within(id, within)}

    def _search(self, turn: RecordedTurn) -> Iterator[RecordedTurn]:
        """The open turns beneath this one, the deepest first, and then itself."""
        journal = self._journal
        for id, started in self._calls_of(turn).items():
            if started.expected and id not in journal.answers:
                journal.note_request(id)  # The store takes a result even before it has that.
            elif started.asks_an_address and journal.is_resumed:
                if (send := peer_send_id(id, journal.nonce)) not in journal.notes.charged:
                    self._peers.append((turn, id))
                else:
                    self._left[id] = partial(left_by_send, send)
            elif child := turn.subagent_of(id):
                self._left[id] = child.conversation.left_after
                if child.conversation.turn_id is not None:
                    yield from self._search(child)
        yield turn

    async def abort_peers(self, tracker: Tracker, relay: Callable[[Event], None]) -> None:
        """Wait for them as a cancelled `ask` does, and count what they did."""
        if not self._peers:
            return
        link = tracker.link
        with self._journal.idling(for_address=True):
            sends = {call: peer_send_id(call, self._journal.nonce) for _, call in self._peers}
            jobs = [job for id in sends.values() if (job := await _aborted(tracker, id))]
            with Patience(link.store.timing.patience if link.store.durable else math.inf):
                for job in jobs:
                    while not job.settled:
                        await job.finished.wait()
        for turn, call in self._peers:
            if status := await read_leased(link, Read(id := sends[call])):
                self._left[call] = partial(left_by_send, id)
                for number, event in enumerate(read_events(b"[%b]" % b",".join(status.events)), 1):
                    if self._journal.is_news(f"{id}#{number}"):
                        relay(event)
                if status.outcome is not None:
                    self._charge(tracker, turn, id, status.state, read_outcome(status.outcome))

    def _charge(
        self, tracker: Tracker, turn: RecordedTurn, id: str, state: State, outcome: Outcome
    ) -> None:
        journal = self._journal
        if journal.is_suspended:
            return
        if self._job is not None:
            Asker(Caller(self._job, None), tracker.root).charge(id, state, outcome)
        else:
            journal.charges_once(Charged(id))
        level: RecordedTurn | None = turn
        while level is not None and (level is not self._top or self._job is None):
            add_spending(Account(journal, level.id), outcome)
            level = level.parent

    def close(self) -> None:
        """Tell of the decisions that no call came to read, and end the subagents' turns."""
        journal = self._journal
        turns = {turn.path: turn for turn in self._turns}
        for id in journal.ids_within(self._within):
            request, answer = journal.notes.asked.get(id), journal.answers.get(id)
            if request and answer is not None and (turn := turns.get(request.path)):
                for event in unreported(journal, decision_event(turn.call_id, request, answer)):
                    turn.emit(event)
        for turn in self._turns:
            actions = turn.conversation.progress.actions
            for id, started in self._calls_of(turn).items():
                if started.expected:
                    drop_if_misshapen(journal, journal.answers, started.expected.call)
                elif actions and id in self._left:  # A retry of the run goes on from there.
                    acted = actions.by_name[started.name]
                    turn.commit(replace(acted, left=self._left[id](acted.left)))
            if turn is not self._top:
                turn.close("aborted", _ABORTED)


async def _aborted(tracker: Tracker, id: str) -> RemoteJob | None:
    """`None` if the send was never made. The store aborts one that is out of reach in the end."""
    try:
        job = await tracker.find(id, None)
    except RetinueError:
        return None
    job.abort(CALLER_CANCELLED)
    return job
