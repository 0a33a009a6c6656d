"""Which turn a front end's message is about, and whether that turn is to be replaced. No I/O.

Neither protocol has a request that says "rewind". A page posts its messages, and those of an edit,
a retry and a stale tab look much alike. So ids carry what tells them apart:

- The id of a turn that a chat began has digests of its message's id, of the page that sent it and
  of its content. It also derives from the id of the turn that it replaced. So a repeated request
  makes the same turn, while an approval, a stop or a rewind that names the old one misses the new.
- The id of a loaded message names its turn, and the load: how far that went, and a random part.

A page goes by its load, or else by the id of its first message. It can rewind only past the turns
that it loaded or sent, since it has not dropped the others but never shown them.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from hashlib import sha256
from itertools import dropwhile, takewhile
from typing import NamedTuple, Self

import attrs

from retinue.agents.sends import GO_ON
from retinue.durable.names import handle_for
from retinue.durable.transcripts import Detailed, TurnState
from retinue.errors import RetinueError
from retinue.messages.failures import ModelFailure, is_retryable
from retinue.messages.parts import File, Message
from retinue.messages.tools import ToolSpec
from retinue.serve.chat_events import Json
from retinue.serve.masks import is_rejection
from retinue.serve.responses import Refused, conflict

STORED_PREFIX = "retinue:"  # This begins the id of a user's message that came out of the store.

_TURN_ID = re.compile(r"(?P<name>\w{12})_(?P<page>\w{8})_(?P<content>\w{8})_\w{20}")
_STORED_ID = re.compile(
    STORED_PREFIX + r"(?P<turn>[^~@]*)(?P<steer>~\d+)?"
    r"(?:@(?P<load>(?P<reach>-?\d{1,19})\.\w+)(?P<last>\.last)?)?"
)


def _digest(*parts: str | bytes) -> str:
    data = (p if isinstance(p, bytes) else p.encode(errors="surrogatepass") for p in parts)
    return sha256(b"".join(sha256(each).digest() for each in data)).hexdigest()


def _name_in(turn_id: str) -> str:
    """What a turn shares with its message, and with the turns that replace it."""
    return found["name"] if (found := _TURN_ID.fullmatch(turn_id)) else _digest(turn_id)[:12]


def names_of(message_ids: Iterable[str], agent: str) -> dict[str, str]:
    """These ids of a user's messages, by each name that their turns may have."""
    return {name: id for id in message_ids for name in _names_of(id, agent)}


def _names_of(message_id: str, agent: str) -> set[str]:
    if stored := _STORED_ID.fullmatch(message_id):
        return {_name_in(stored["turn"])}
    # A turn from a store of format 1 has the id that its key gave it.
    key = f"ag-ui:{sha256(message_id.encode(errors='surrogatepass')).hexdigest()}"
    return {_digest(message_id)[:12], _name_in(handle_for(agent, key))}


@attrs.frozen
class ChatTurn:
    """A turn, without what it said to its model in the user's role."""

    id: str
    number: int
    status: TurnState
    messages: list[Message]
    is_retryable: bool
    has_actions: bool

    @classmethod
    def of(cls, read: Detailed) -> Self:
        turn = read.turn
        own = 1 if _TURN_ID.fullmatch(turn.id) else 0  # The user's words stay, whatever they are.
        messages = [*turn.messages[:own], *(m for m in turn.messages[own:] if not is_rejection(m))]
        if not own and messages and (messages[0].role, messages[0].text) == ("user", GO_ON):
            del messages[0]
        may_pass = isinstance(turn.error, ModelFailure) and is_retryable(turn.error)
        return cls(turn.id, read.number, turn.status, messages, may_pass, read.actions > 0)

    @property
    def name(self) -> str:
        return _name_in(self.id)

    @property
    def is_open(self) -> bool:
        return self.status in ("queued", "running", "waiting")

    @property
    def has_question(self) -> bool:
        return bool(self.messages) and self.messages[0].role == "user"

    @property
    def has_called(self) -> bool:
        return self.has_actions or any(message.calls for message in self.messages)

    @property
    def follows_others(self) -> bool:
        """Whether a page sent it along with earlier messages."""
        return self.digest("page") not in (None, self.name[:8])

    def digest(self, part: str) -> str | None:
        return found[part] if (found := _TURN_ID.fullmatch(self.id)) else None


def with_retries(turns: Sequence[ChatTurn]) -> list[ChatTurn]:
    """The first of these turns, and those that go on from it with no message of their own."""
    return [turns[0], *takewhile(lambda turn: not turn.has_question, turns[1:])]


def is_steer(message_id: str) -> bool:
    """Whether it is the id of a loaded message that joined a turn, and did not begin it."""
    return bool((stored := _STORED_ID.fullmatch(message_id)) and stored["steer"])


def stored_ids(turns: Sequence[ChatTurn]) -> Callable[[ChatTurn, int], str]:
    """For one load of these turns, the id of the user's message at a position in one of them."""
    load = f"{turns[-1].number if turns else 0}.{os.urandom(4).hex()}"
    last = next((turn for turn in reversed(turns) if turn.has_question), None)

    def id_of(turn: ChatTurn, position: int) -> str:
        steer, end = f"~{position}" if position else "", ".last" if turn is last else ""
        return f"{STORED_PREFIX}{turn.id}{steer}@{load}{end}"

    return id_of


def question_text(message: Message) -> str:
    """A stored message of the user's. Its files are only named, since they may be large."""
    return "\n".join([message.text, *map(_label, _files_of(message))])


def _files_of(message: Message) -> list[File]:
    return [part for part in message.parts if type(part) is File]


def _label(file: File) -> str:
    return f"[Attached: {file.name or file.media_type}]"


@attrs.frozen
class Question:
    """The user's last message, under the front end's id for it, and what its request gives away."""

    id: str
    text: str
    files: list[File]
    context: Json
    earlier: Sequence[str] = ()
    """The ids of the user's messages before it."""
    declines: bool = True
    """Whether it withdraws a turn that waits for the user's approval, or is refused then."""
    is_named: bool = False
    """Whether the request names the message as the one to go back to."""
    answer: str | None = None
    """The id of the turn whose answer the request names as the one to replace."""
    may_regenerate: bool = False
    """Whether the request is either a regenerate or a retry."""
    had_answer: Callable[[ChatTurn], bool] = lambda turn: False
    """Whether the page is known to have shown a turn's answer, which it has then dropped."""
    latest: str | None = None
    """The id of the last turn that the page has heard of, if the protocol tells."""
    tools: tuple[ToolSpec, ...] = ()
    """The front end's own."""
    follows_calls: Collection[str] = ()
    """The calls that the page shows just before it, and to which it may be the answer."""

    @property
    def is_stored(self) -> bool:
        return self.id.startswith(STORED_PREFIX)

    @property
    def is_plain(self) -> bool:
        """Whether nothing in the request says that the message was sent before."""
        return not (self.is_named or self.answer or self.may_regenerate or self.is_stored)

    @property
    def page(self) -> str:
        first = (*self.earlier, self.id)[0]
        stored = _STORED_ID.fullmatch(first)
        return _digest((stored and stored["load"]) or first)[:8]

    @property
    def content(self) -> str:
        parts = (p for f in self.files for p in (f.data, f.media_type, f.name or ""))
        return _digest(self.text, *parts)[:8]

    def turn_id(self, agent: str, replaced: ChatTurn | None, *, keeps_name: bool) -> str:
        name = replaced.name if replaced and keeps_name else _digest(self.id)[:12]
        start = f"{name}_{self.page}_{self.content}"
        return f"{start}_{_digest(agent, start, replaced.id if replaced else '')[:20]}"

    def with_files_of(self, message: Message) -> Self:
        """A loaded message only names its files. It keeps those whose names it still has."""
        lines, kept = f"{self.text}\n", []
        for file in reversed(_files_of(message)):
            before, found, after = f"\n{lines}".rpartition(f"\n{_label(file)}\n")
            if found:
                lines = f"{before}\n{after}"[1:]
                kept.append(file)
        return attrs.evolve(self, text=lines[:-1], files=[*reversed(kept), *self.files])

    def is_that_of(self, turn: ChatTurn) -> bool:
        message = turn.messages[0]
        is_equal = (self.text, self.files) == (message.text, _files_of(message))
        return is_equal or self.content == turn.digest("content")

    def has_seen(self, turn: ChatTurn) -> bool:
        """Whether its page loaded or sent a turn."""
        loads = (
            _STORED_ID.fullmatch(id) for id in (*self.earlier[-1:], *self.earlier[:1], self.id)
        )
        reach = max((int(each["reach"]) for each in loads if each and each["reach"]), default=None)
        return turn.digest("page") == self.page or (reach is not None and turn.number <= reach)


class Plan(NamedTuple):
    """A send to make, in the place of the turns in `removed`."""

    question: Question
    turn_id: str
    removed: Sequence[ChatTurn] = ()
    is_behind: bool = False
    """Whether turns will stay that the page lacks."""


def plan(question: Question, turns: Sequence[ChatTurn], agent: str) -> Plan | ChatTurn:
    """What to send, or the turn that the request repeats.

    `turns` are the last ones, from that of the page's latest message that has one.
    """
    if turns and turns[0].name in _names_of(question.id, agent):
        return _for_known(question, turns, agent)
    if question.is_stored or question.answer:
        raise _stale()
    is_anchored = bool(turns) and turns[0].name in names_of(question.earlier, agent)
    lacking = list(dropwhile(lambda turn: not turn.has_question, turns[1:])) if is_anchored else []
    if question.latest is None:
        removed = list(dropwhile(lambda t: not (t.has_question and question.has_seen(t)), lacking))
        # A page that has just what it loaded may have come out of a cache, and dropped nothing.
        if removed and (before := _STORED_ID.fullmatch(question.earlier[-1])) and before["last"]:
            raise _stale()
    else:
        removed = lacking if any(turn.id == question.latest for turn in lacking) else []
    if removed and not _has_seen_all(question, removed):
        raise _stale()
    id = question.turn_id(agent, removed[0] if removed else None, keeps_name=False)
    return Plan(question, id, removed, is_behind=len(removed) < len(lacking))


def _for_known(question: Question, turns: Sequence[ChatTurn], agent: str) -> Plan | ChatTurn:
    turn, is_last = turns[0], len(turns) == 1
    if question.is_stored:
        if is_steer(question.id) or not turn.has_question:
            raise conflict(
                "This message joined a turn that was under way, and a turn is only replaced whole. "
                "Regenerate or edit the message that began it."
            )
        question = question.with_files_of(turn.messages[0])
    is_edit = not question.is_that_of(turn)
    if not (is_edit or _wants_another(question, turns)):
        return with_retries(turns)[-1]
    # A client that numbers its messages from 1 again after a restart is not editing them.
    if is_edit and question.is_plain and not (question.earlier or question.latest):
        raise Refused(
            "A message with this id was sent with other content. Give a new message a new id.",
            code="KEY_CONFLICT",
        )
    # Whoever has the message may ask it again, but an edit would undo that of another page.
    if not ((is_last and not is_edit) or _has_seen_all(question, turns, is_edit=is_edit)):
        raise _stale()
    return Plan(question, question.turn_id(agent, turn, keeps_name=True), turns)


def _wants_another(question: Question, turns: Sequence[ChatTurn]) -> bool:
    """Whether the same message again is for a new answer. In doubt, no call may run twice."""
    turn = turns[0]
    if question.answer:
        return any(question.answer == each.id for each in with_retries(turns))
    if any(map(question.had_answer, turns)):
        return True
    if len(turns) > 1:
        return question.is_named or question.may_regenerate
    if turn.has_called:
        return False
    if question.is_stored and not (question.is_named or question.may_regenerate):
        return False  # It is a request for the thread.
    is_over = question.may_regenerate and not turn.is_open
    return is_over or turn.is_retryable or question.latest == turn.id


def _has_seen_all(question: Question, turns: Sequence[ChatTurn], *, is_edit: bool = False) -> bool:
    if question.latest is not None:
        is_own_last = len(turns) == 1 and question.has_seen(turns[0])
        return is_own_last or question.latest == turns[-1].id
    # A front end that sends each message alone cannot be told from itself in another tab.
    is_alone = not question.earlier and (is_edit or question.is_named or bool(question.answer))
    return all(
        question.has_seen(turn) or (is_alone and turn.digest("page") == turn.name[:8])
        for turn in turns
    )


def _stale() -> RetinueError:
    return conflict(
        "The conversation has changed since this page loaded it, so nothing was sent or removed. "
        "Load it again."
    )
