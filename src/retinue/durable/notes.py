"""What a hosted turn's notes add up to: all that a resume needs beside the agent's own records."""

from collections import defaultdict

from retinue.agents.records import Record, Settled
from retinue.agents.state import Conversation
from retinue.durable.formats import (
    Asked,
    Charged,
    ChildRecord,
    Doomed,
    Named,
    Note,
    Resumes,
    Spent,
    decode,
    encode,
)
from retinue.durable.replay import replay
from retinue.messages.approvals import ApprovalRequest

_EXCUSE = "#lease-"


def excuse(token: int) -> bytes:
    """The note by which a worker that has lost a lease says that it did not crash."""
    return encode([Charged(f"{_EXCUSE}{token}")])


class Notes:
    def __init__(self, entries: list[bytes]) -> None:
        self.children: defaultdict[str, list[Record]] = defaultdict(list)
        self.names: dict[str, str] = {}  # by call
        self.doomed: dict[str, Doomed] = {}
        self.asked: dict[str, ApprovalRequest] = {}
        self.charged: set[str] = set()
        self.answers: dict[str, Charged] = {}
        self.resumes = Resumes(0)
        self._spent: dict[str, Spent] = {}
        for entry in entries:
            for note in decode(entry, list[Note]):
                self._recall(note)
        for records in self.children.values():  # or damage would show as a subagent's crash
            trial = Conversation(())
            for record in records:
                if not isinstance(record, Settled):  # which a resume skips too
                    replay(trial, record)

    def _recall(self, note: Note) -> None:
        match note:
            case ChildRecord():
                self.children[note.turn_id].append(note.record)
            case Named():
                self.names[note.call_id] = note.name
            case Spent():
                self.count(note)
            case Charged():
                self.mark(note)
                if note.outcome is not None:
                    self.answers[note.handle] = note
            case Doomed():
                self.doomed[note.turn_id] = note
            case Asked():
                self.asked[note.request.id] = note.request
            case Resumes():
                self.resumes = note

    def mark(self, note: Charged) -> None:
        if note.anew:
            self.charged -= {each for each in self.charged if each.partition("#")[0] == note.handle}
        else:
            self.charged.add(note.handle)

    def count_excuses(self) -> int:
        return sum(mark.startswith(_EXCUSE) for mark in self.charged)

    def spent(self, key: str) -> Spent:
        return self._spent.get(key) or Spent(key)

    def count(self, more: Spent) -> None:
        was = self.spent(more.key)
        total = Spent(more.key, was.usage + more.usage, was.tool_calls + more.tool_calls)
        self._spent[more.key] = total

    def pop_asked(self, call_id: str) -> list[str]:
        """The ids of the requests made for a call, or for its items or children."""
        ids = [id for id in self.asked if id.startswith((f"{call_id}-", f"{call_id}."))]
        for id in ids:
            del self.asked[id]
        return ids
