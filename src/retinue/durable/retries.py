"""What a failed turn leaves with its handle, and the send that `Supervisor.retry` makes of that.

The failed turn has closed its calls and left its messages in the history. So to go on from its last
record is to take a new turn, with the same options and no new input. A workflow's run has
its input again, together with its actions.
"""

import os
from hashlib import sha256

from msgspec.structs import replace

from retinue.agents.actions import Arrived, Left
from retinue.agents.delegation import Untraceable
from retinue.agents.loop import REJECTED
from retinue.agents.sends import GO_ON, Err, user_message
from retinue.durable.formats import Outcome, StoredSend, decode, encode, read_outcome
from retinue.errors import RetinueError
from retinue.messages.failures import ParseFailure
from retinue.stores.ops import PAST_EVERY_EVENT, Read, Status
from retinue.stores.store import Link


def kept_for_retry(
    send: StoredSend, outcome: Outcome, has_begun: bool, left: Left | None,
    unread: tuple[Arrived, ...],
) -> bytes:  # fmt: skip
    """The input of a turn that never began is in no history, so its retry sends that again."""
    if left is not None or not has_begun:
        left = left or send.left
        if unread:
            left = replace(left or Left(), signals=(*(left.signals if left else ()), *unread))
        return encode(replace(send, goes_on=send.goes_on or has_begun, left=left))
    text = GO_ON
    if isinstance(outcome.result, Err) and isinstance(
        failure := outcome.result.error, ParseFailure
    ):
        text = f"{REJECTED}: {failure.cause}\nReply again."
    return encode(replace(send, message=user_message(text), goes_on=True))


def send_to_retry(id: str, status: Status) -> StoredSend:
    state = status.state
    if status.outcome is not None:
        state = read_outcome(status.outcome).status(state)
    if status.retry is not None and state == "failed":
        send: StoredSend = decode(status.retry, StoredSend)
        return replace(send, nonce=os.urandom(4).hex())
    message = f"The send {id!r} is {state}, and only one that has failed can be retried."
    if state == "failed":
        message = f"The store does not have what it takes to retry {id!r}. Send a new message."
    raise RetinueError(message, code="CONFLICT")


def retry_id(id: str, kept: bytes) -> str:
    """It follows from the failed send, so that the run which made that can find its retry."""
    return sha256(id.encode() + kept).hexdigest()[:24]


async def last_try(link: Link, sends: tuple[str, ...]) -> tuple[str, Status] | None:
    """The latest of an action's sends and their retries, except any that has left nothing."""
    for id in sends:
        status, found = await link.do(Read(id, PAST_EVERY_EVENT)), None
        if status is None:
            raise Untraceable
        while status is not None and status.retry is not None:
            found, id = (id, status), retry_id(id, status.retry)
            status = await link.do(Read(id, PAST_EVERY_EVENT))
        if status is not None and status.state == "failed":
            raise Untraceable
        if status is not None and status.state != "aborted":
            return id, status
        if found is not None:
            return found
    return None
