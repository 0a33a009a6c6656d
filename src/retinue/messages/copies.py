"""Copies to show to user code, so that no edit in place reaches a history or a waiting call.

Messages are frozen, but for the dicts that a model's parts hold: `arguments` and `native`.
"""

from copy import deepcopy

import msgspec
from msgspec.structs import replace

from retinue.messages.events import ApprovalRequested, Event, StepCompleted, ToolStarted
from retinue.messages.parts import Message, ToolCall
from retinue.messages.turn import Turn

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Message).decode


def copy_message(message: Message) -> Message:
    return _decode(_encode(message)) if message.role == "assistant" else message


def copy_turn(turn: Turn) -> Turn:
    return replace(turn, messages=tuple(map(copy_message, turn.messages)))


def copy_call(call: ToolCall) -> ToolCall:
    return replace(call, arguments=deepcopy(call.arguments), native=deepcopy(call.native))


def copy_event(event: Event) -> Event:
    if type(event) is StepCompleted:
        return replace(event, message=copy_message(event.message))
    if type(event) is ToolStarted:
        return replace(event, call=copy_call(event.call))
    return deepcopy(event) if type(event) is ApprovalRequested else event
