"""The only things that change an agent's state. Applied again in order, they rebuild it."""

from typing import TypeAlias

import msgspec

from retinue.messages.parts import Message, ToolResult
from retinue.messages.turn import TurnStatus
from retinue.models.model import Finish


class _Record(msgspec.Struct, frozen=True, gc=False):
    pass


class Began(_Record, frozen=True, tag="began"):
    """A turn started, with its user message."""

    turn_id: str
    message: Message


class Prompted(_Record, frozen=True, tag="prompted"):
    """A user message came in mid-turn, to have the output repaired."""

    message: Message


class Stepped(_Record, frozen=True, tag="stepped"):
    """The model finished a message. With it, the conversation is `context_tokens` long."""

    message: Message
    finish: Finish
    context_tokens: int


class CallStarted(_Record, frozen=True, tag="call_started"):
    """From here on, the call may have had its effect."""

    call_id: str


class CallAnswered(_Record, frozen=True, tag="call_answered"):
    """A call got its one result."""

    result: ToolResult


class Reset(_Record, frozen=True, tag="reset"):
    """The history was replaced."""

    messages: tuple[Message, ...]


class Settled(_Record, frozen=True, tag="settled"):
    """The turn ended."""

    status: TurnStatus


Record: TypeAlias = Began | Prompted | Stepped | CallStarted | CallAnswered | Reset | Settled
