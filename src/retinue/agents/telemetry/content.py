"""Prompts and results as span attributes, which a program has to ask for."""

import os
from collections.abc import Sequence
from typing import Any

from retinue.messages.parts import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from retinue.messages.text import to_json
from retinue.models.model import ModelRequest


def is_wanted() -> bool:
    choice = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return choice.strip().lower() in ("true", "span_only", "span_and_event")


def of_turn(input: Message, added: Sequence[Message]) -> dict[str, Any]:
    facts = {"gen_ai.input.messages": to_json([_message(input)])}
    if added and added[-1].role == "assistant":
        facts |= of_response(added[-1], "stop")
    return facts


def of_request(request: ModelRequest) -> dict[str, Any]:
    system = to_json([_part(Text(request.system))]) if request.system else None
    messages = to_json([_message(message) for message in request.messages])
    return {"gen_ai.system_instructions": system, "gen_ai.input.messages": messages}


def of_response(message: Message, reason: str) -> dict[str, Any]:
    return {"gen_ai.output.messages": to_json([_message(message) | {"finish_reason": reason}])}


def of_call(call: ToolCall) -> dict[str, Any]:
    return {"gen_ai.tool.call.arguments": to_json(call.arguments)}


def _message(message: Message) -> dict[str, Any]:
    return {"role": message.role, "parts": [_part(part) for part in message.parts]}


def _part(part: Part) -> dict[str, Any]:
    match part:
        case Text(text):
            return {"type": "text", "content": text}
        case Thinking(text):
            return {"type": "reasoning", "content": text}
        case ToolCall(id, name, arguments):
            return {"type": "tool_call", "id": id, "name": name, "arguments": arguments}
        case ToolResult(call_id, _, content):
            return {"type": "tool_call_response", "id": call_id, "response": content}
        case File(_, media_type):  # its bytes would swamp a span
            return {"type": "attachment", "mime_type": media_type}
