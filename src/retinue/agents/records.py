"""The only things that change an agent's state. Applied again in order, they rebuild it."""

from typing import TypeAlias

import msgspec

from retinue.messages.parts import Message, ToolCall, ToolResult
from retinue.messages.turn import TurnStatus
from retinue.models.model import Finish


class _Record(msgspec.Struct, frozen=True, gc=False):
    pass


class Began(_Record, frozen=True, tag="began"):
    """A turn started, with its user message, `at` a Unix time."""

    turn_id: str
    message: Message
    at: float


class Steered(_Record, frozen=True, tag="steered"):
    """A user message came in mid-turn, and waits for the step to end."""

    message: Message


class Heard(_Record, frozen=True, tag="heard"):
    """The steering messages that were waiting joined the history."""


class Rejected(_Record, frozen=True, tag="rejected"):
    """The model's answer was unusable, and `message` asks it for another."""

    message: Message


class Stepped(_Record, frozen=True, tag="stepped"):
    """The model finished a message. With it, the conversation is `context_tokens` long."""

    message: Message
    finish: Finish
    context_tokens: int


class CallStarted(_Record, frozen=True, tag="call_started"):
    """From here on, the call may have had its effect. `rewritten` is what a hook made of it."""

    call_id: str
    name: str
    rewritten: ToolCall | None = None


class CallAnswered(_Record, frozen=True, tag="call_answered"):
    """A call got its one result."""

    result: ToolResult


class Transferred(_Record, frozen=True, tag="transferred"):
    """The agent with this name speaks from the next step on."""

    name: str


class Summarised(_Record, frozen=True, tag="summarised"):
    """A compactor replaced the history."""

    messages: tuple[Message, ...]


class Reset(_Record, frozen=True, tag="reset"):
    """The conversation began anew, with this history. No `speaker` is its first agent."""

    messages: tuple[Message, ...]
    speaker: str | None = None


class Settled(_Record, frozen=True, tag="settled"):
    """The turn ended."""

    status: TurnStatus


Record: TypeAlias = (
    Began | Steered | Heard | Rejected | Stepped | CallStarted | CallAnswered | Transferred
    | Summarised | Reset | Settled
)  # fmt: skip
