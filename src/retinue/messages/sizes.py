"""A rough count of tokens, for what no provider has counted yet."""

from retinue.messages.parts import File, Message, Part, ToolCall, ToolResult

BYTES_PER_TOKEN = 4

_PER_MESSAGE = 4
_PER_IMAGE = 1500


def estimate_tokens(message: Message) -> int:
    return _PER_MESSAGE + sum(map(_estimate, message.parts))


def _estimate(part: Part) -> int:
    if isinstance(part, File):
        is_text = part.media_type.startswith("text/")
        return len(part.data) // BYTES_PER_TOKEN if is_text else _PER_IMAGE
    if isinstance(part, ToolResult):
        return _of_text(part.content) + sum(map(_estimate, part.files))
    return _of_text(f"{part.name}{part.arguments}" if isinstance(part, ToolCall) else part.text)


def _of_text(text: str) -> int:
    return len(text.encode()) // BYTES_PER_TOKEN
