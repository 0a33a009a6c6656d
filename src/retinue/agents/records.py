"""The only things that change an agent's state. Applied again in order, they rebuild it."""

from typing import TypeAlias

import msgspec

from retinue.messages.parts import Message, ToolResult
from retinue.messages.turn import TurnStatus
from retinue.messages.usage import Usage
from retinue.models.model import Finish


class Began(msgspec.Struct, frozen=True, tag="began"):
    """A turn started, with its user message."""

    turn_id: str
    message: Message


class Prompted(msgspec.Struct, frozen=True, tag="prompted"):
    """A user message came in mid-turn, to have the output repaired."""

    message: Message


class Spent(msgspec.Struct, frozen=True, tag="spent"):
    """The turn made a request, whatever came of it."""

    usage: Usage


class Stepped(msgspec.Struct, frozen=True, tag="stepped"):
    """The model finished a message. With it, the conversation is `context_tokens` long."""

    message: Message
    finish: Finish
    context_tokens: int


class CallStarted(msgspec.Struct, frozen=True, tag="call_started"):
    """From here on, the call may have had its effect."""

    call_id: str


class CallAnswered(msgspec.Struct, frozen=True, tag="call_answered"):
    """A call got its one result."""

    result: ToolResult


class Reset(msgspec.Struct, frozen=True, tag="reset"):
    """The history was replaced."""

    messages: tuple[Message, ...]


class Settled(msgspec.Struct, frozen=True, tag="settled"):
    """The turn ended."""

    status: TurnStatus


Record: TypeAlias = (
    Began | Prompted | Spent | Stepped | CallStarted | CallAnswered | Reset | Settled
)
