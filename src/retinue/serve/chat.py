"""What the chat protocols share: sending a message, finding its turn again, and following it.

A chat is a conversation, and its stored history is the truth. A request starts a turn, or finds the
turn that an earlier request started, and streams that turn's events until it ends or has a question
for the user. One turn may thus take several requests, each on any server. The id of the user's
message is the send's key, which is how a later request finds the turn.

`ag_ui.py` and `ai_sdk.py` read their protocols' requests, and leave the rest to a `Chat`.
"""

import math
from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Any, TypeAlias

import attrs
import msgspec
import trio

from retinue.actors.handle import Handle, ticket_of
from retinue.agents.instruct import Instruct
from retinue.agents.sends import Ok
from retinue.durable.address import Address
from retinue.durable.formats import DELTAS
from retinue.durable.handles import RemoteJob
from retinue.durable.names import MAX_LENGTH, agent_name, handle_for
from retinue.errors import RetinueError
from retinue.messages.events import ApprovalRequested, Event, StepCompleted
from retinue.messages.parts import File
from retinue.messages.text import to_json
from retinue.messages.tools import ApprovalRequest, Decision
from retinue.serve.chat_events import (
    STORED_PREFIX,
    Ask,
    Json,
    Place,
    Translator,
    by_id,
    place_of,
    question_text,
)
from retinue.serve.masks import is_rejection
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Request
from retinue.serve.responses import Refused, Write, bad_request, checking, frame
from retinue.serve.stored_turns import JournalTurn, turns_of
from retinue.stores import ops

# After one call asks the user for approval, the other calls of its step get this many seconds to
# ask too, so that one form has them all.
GATHER_TIME = 0.1

# A queued message looks at the turn before it after this many seconds, and then ever less often.
_FIRST_LOOK = 0.5
_LONGEST_BETWEEN_LOOKS = 15.0
_DECLINED = "the user sent a new message instead of approving"

SEND_REFUSALS = (
    UNKNOWN_KIND | FULL_INBOX | {409: "The request would edit a message, or answer it anew."}
)

Id: TypeAlias = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_LENGTH)]
# A response ends with questions for the user, with the turn's answer, or with why there is none.
Ending: TypeAlias = list[Ask] | Ok[Any] | RetinueError


class Camel(msgspec.Struct, frozen=True, rename="camel"):
    """A part of what a front end posts. Fields that are not named are ignored."""


@attrs.frozen
class Question:
    """The user's last message, under the front end's id for it."""

    id: str
    text: str
    files: list[File]
    context: Json
    declines: bool = True
    """Whether it withdraws a turn that waits for the user's approval, or is refused then."""


@attrs.frozen
class Chat:
    """One of the caller's conversations, as a front end of one protocol reaches it."""

    _request: Request
    _address: Address
    _protocol: str
    _aborts_on_leaving: bool

    # Finding turns

    def turn_id(self, question_id: str) -> str:
        """The id of the handle, and so of the turn, that a user's message starts."""
        if question_id.startswith(STORED_PREFIX):
            return question_id.removeprefix(STORED_PREFIX)
        return handle_for(self._agent, self._key(question_id))

    async def turns(self) -> list[JournalTurn]:
        """The conversation, without what a turn said to its model in the user's role."""
        turns = turns_of(await self._request.turns(self._address))
        for turn in turns:
            start = 1 if turn.handle else 0  # The question is the user's, whatever it says.
            turn.messages[start:] = [m for m in turn.messages[start:] if not is_rejection(m)]
        return [turn for turn in turns if turn.messages]

    async def find(self, turn_id: str) -> Handle[Any] | None:
        """The handle of one of this chat's turns, unless it has expired."""
        try:
            handle = await self._request.handle(turn_id, with_deltas=True)
        except RetinueError as error:
            if error.code != "NOT_FOUND":
                raise
            return None
        return handle if _job_of(handle).agent == self._agent else None

    async def open_turn(self, turns: list[JournalTurn]) -> Handle[Any] | None:
        """The handle of the last of `turns`, if that had not ended."""
        if turns and turns[-1].handle and turns[-1].status is None:
            return await self.find(turns[-1].handle)
        return None

    @property
    def _agent(self) -> str:
        return agent_name(self._address.kind, self._address.id)

    def _key(self, question_id: str) -> str:
        # A request's id would not do, because a client that tries again makes up another.
        return f"{self._protocol}:{sha256(question_id.encode()).hexdigest()}"

    # Starting and stopping them

    async def ask(self, question: Question) -> Handle[Any] | None:
        """Start the question's turn, or rejoin it. `None` if the question came out of the store."""
        if not question.id.startswith(STORED_PREFIX):
            return await self._send(question)
        turn = by_id(await self.turns()).get(self.turn_id(question.id))
        if turn and (question.files or question.text != question_text(turn.messages[0])):
            raise _cannot_edit()
        return None

    async def ask_again(self, question: Question) -> Handle[Any]:
        """Like `ask`, for a front end that may have dropped an answer in order to get another.

        That takes rewinding the conversation, so it is refused. A question that never arrived, is
        still being answered or met a failure needs no rewind.
        """
        turn_id = self.turn_id(question.id)
        if earlier := await self.find(turn_id):
            is_over = earlier.state == "aborted" or (
                earlier.state == "done" and (await earlier.result()).ok
            )
        else:  # Its key may have expired, and to send it would then ask twice.
            is_over = turn_id in by_id(await self.turns())
        if not is_over:
            if handle := await self.ask(question):
                return handle
            if earlier and earlier.state in ("queued", "running"):
                return earlier
        raise Refused(
            "This message has had its turn, and the server cannot regenerate an answer or edit a "
            "message. Send a new message instead.",
            code="ALREADY_ANSWERED",
        )

    async def abort(self, handle: Handle[Any], reason: str) -> bool:
        """Abort a turn, and wait until that is stored. `False` if it had ended."""
        if was_open := handle.cancel(reason):
            await self._request.handle(handle.id)  # The store takes this read after the abort.
        return was_open

    async def _send(self, question: Question) -> Handle[Any]:
        ahead, waiting = await self._waiting_before(self.turn_id(question.id))
        # The message would queue, unseen, for as long as the operator takes.
        if theirs := [each.tool for each in waiting if each.approver != "user"]:
            raise bad_request(
                "messages",
                f"The conversation waits for an operator to decide a call of {theirs[0]}. Send "
                "the message after that, or clear the conversation first.",
            )
        if ahead and not question.declines:
            raise bad_request(
                "resume",
                f"The thread waits for the approval {waiting[0].id!r}. Answer it in `resume` "
                "first. A run with no messages shows it again.",
            )
        handle = await self._post(question)
        if ahead and handle.state == "queued":
            await self.abort(ahead, _DECLINED)
        return handle

    async def make_way(self, handle: Handle[Any]) -> None:
        """Wait for a turn to begin, and decline whatever the one before it comes to ask the user.

        The front end has left that turn, and so would never show the question.
        """
        patience = _FIRST_LOOK
        while True:
            with trio.move_on_after(patience):
                await anext(handle.events(), None)
                return
            ahead, waiting = await self._waiting_before(handle.id)
            if ahead and handle.state == "queued" and any(r.approver == "user" for r in waiting):
                await self.abort(ahead, _DECLINED)
            patience = min(2 * patience, _LONGEST_BETWEEN_LOOKS)

    async def _waiting_before(
        self, turn_id: str
    ) -> tuple[Handle[Any] | None, list[ApprovalRequest]]:
        """Another turn of this chat that waits for approvals, if there is one, and those."""
        running = await self._request.hosting.link.do(ops.Running(self._agent))
        if running is None or running == turn_id or not (ahead := await self.find(running)):
            return None, []
        asked = {e.request.id for e in _job_of(ahead).events if isinstance(e, ApprovalRequested)}
        waiting = await self._request.waiting(list(asked))
        return (ahead if waiting else None), waiting

    async def _post(self, question: Question) -> Handle[Any]:
        prompt = Instruct(question.text, files=question.files, vars="optional")
        key, context = self._key(question.id), question.context
        with checking("body"):
            sent = self._request.send(self._address, prompt, key=key, context=context)
        try:
            await sent.accepted()
            return await self._request.handle(sent.id, with_deltas=True)
        except RetinueError as error:
            if error.code == "KEY_CONFLICT":
                raise _cannot_edit() from None
            raise
        except trio.Cancelled:
            if self._aborts_on_leaving:
                sent.cancel("its client left")
            raise

    # Following them

    async def follow(
        self,
        handle: Handle[Any],
        translator: Translator,
        decisions: Mapping[str, Decision],
        write: Write,
    ) -> Ending:
        """Send a turn's events until it ends or needs the user. `decisions` go by request id.

        A decision counts only if the turn asks the user for it, so none reaches another turn.
        """
        job, view = _job_of(handle), self._request.view
        events, deltas, taken, ask_at = handle.events(), _Deltas(job), 0, math.inf
        while True:
            # A request may be answered by an event that is here already, so read those first.
            is_behind = taken < len(job.events)
            if not is_behind and trio.current_time() >= ask_at:
                ask_at = math.inf
                if asks := await self._undecided(translator, decisions):
                    translator.pause()
                    return asks
            with trio.move_on_at(math.inf if is_behind else ask_at) as waiting:
                event = await anext(events, None)
            if waiting.cancelled_caught:
                continue
            if event is None:
                return await self._outcome(handle, translator)
            taken += 1
            if not (deltas.allow(taken, event) and (event := view.event(event))):
                continue
            translator.translate(event)
            await flush(write, translator)
            if isinstance(event, ApprovalRequested) and event.request.approver == "user":
                if (decision := decisions.get(event.request.id)) is None:
                    ask_at = min(ask_at, trio.current_time() + GATHER_TIME)
                elif await self._open_to_user([event.request.id]):
                    await self._request.decide(event.request.id, decision)

    async def _undecided(
        self, translator: Translator, decisions: Mapping[str, Decision]
    ) -> list[Ask]:
        """The turn's requests to the user that nobody has decided, here or elsewhere."""
        asks = [ask for ask in translator.asks.values() if ask.request_id not in decisions]
        still_open = await self._open_to_user([a.request_id for a in asks]) if asks else set()
        return [ask for ask in asks if ask.request_id in still_open]

    async def _open_to_user(self, ids: list[str]) -> set[str]:
        """Those of these requests that wait, and are on record as ones that a user may decide."""
        return {each.id for each in await self._request.waiting(ids) if each.approver == "user"}

    async def _outcome(self, handle: Handle[Any], translator: Translator) -> Ending:
        if handle.state not in ("queued", "running"):  # A suspended turn is not over.
            translator.close()
        try:
            result = self._request.view.result(await handle.result())
        except RetinueError as error:
            return self._request.view.error(error)
        if isinstance(result, Ok):
            return result
        return Refused(result.error.message, code=f"{result.error.kind.upper()}_FAILURE")


async def flush(write: Write, translator: Translator | None, *more: Json) -> None:
    """Send the events in the translator's outbox, and then `more`."""
    events = [*(translator.outbox if translator else ()), *more]
    if translator:
        translator.outbox.clear()
    if events:
        await write(b"".join(frame(to_json(event).encode()) for event in events))


class _Deltas:
    """Says which deltas to show. The rest of a step's text comes with the finished step.

    Deltas are not stored, so only the job that made the send has them all. Any other may have
    joined in the middle of a step, and must first see something else happen in that turn.
    """

    def __init__(self, job: RemoteJob) -> None:
        self._has_all = job.is_first
        self._joined_at = len(job.events)
        self._heard_from: set[Place] = set()
        self._finished_at = {
            place_of(event): number
            for number, event in enumerate(job.events, 1)
            if isinstance(event, StepCompleted)
        }

    def allow(self, number: int, event: Event) -> bool:
        place = place_of(event)
        if isinstance(event, DELTAS):
            is_whole = self._has_all or place in self._heard_from
            return is_whole and number > self._finished_at.get(place, 0)
        if number > self._joined_at:
            self._heard_from.add(place)
        return True


def _job_of(handle: Handle[Any]) -> RemoteJob:
    job = ticket_of(handle)
    assert isinstance(job, RemoteJob)
    return job


def _cannot_edit() -> RetinueError:
    return Refused(
        "A message with this id was sent with other content, and the server cannot edit a message. "
        "Send a new message instead.",
        code="KEY_CONFLICT",
    )
