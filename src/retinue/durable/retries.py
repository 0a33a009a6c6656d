"""What a failed turn leaves with its handle, and the send that `Supervisor.retry` makes of that.

The failed turn has closed its calls and left its messages in the history. So to go on from its last
record is to take a new turn, with the same options and no new input. A workflow's run has
its input again, together with its actions.
"""

import os

from msgspec.structs import replace

from retinue.agents.actions import Left
from retinue.agents.loop import REJECTED
from retinue.agents.sends import GO_ON, Err, user_message
from retinue.durable.formats import Outcome, StoredSend, decode, encode, read_outcome
from retinue.errors import RetinueError
from retinue.messages.failures import ParseFailure
from retinue.stores.ops import Status


def kept_for_retry(send: StoredSend, outcome: Outcome, has_begun: bool, left: Left | None) -> bytes:
    """The input of a turn that never began is in no history, so its retry sends that again."""
    if not has_begun:
        return encode(send)
    if left is not None:
        return encode(replace(send, goes_on=True, left=left))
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
