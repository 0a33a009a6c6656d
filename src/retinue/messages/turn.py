"""The account of a finished turn."""

from typing import Literal, TypeAlias

import msgspec

from retinue.messages.parts import Message

TurnStatus: TypeAlias = Literal["done", "failed", "aborted"]
StopReason: TypeAlias = Literal["max-steps", "token-limit", "max-output", "budget", "stop"]


class Turn(msgspec.Struct, frozen=True, gc=False):
    """One send to an agent: its handle's id, how it ended, and the messages that it added.

    In a result they are the history's own, so copy a call's `arguments` before you edit them.
    """

    id: str
    status: TurnStatus
    messages: tuple[Message, ...]
