"""Between our parts and the content blocks inside frames."""

import base64
import contextlib
import uuid

from retinue.claude_code.frames import Frame, child, children, text
from retinue.messages.parts import File, Message, Part, Text, Thinking, ToolCall, ToolResult
from retinue.messages.secrets import redact
from retinue.messages.text import shorten, to_json
from retinue.models.protocols.codec import base64_of

_FORMAT = (
    "Your final answer must be JSON that fits the schema below. Give it through the "
    "StructuredOutput tool if you have that, and otherwise reply with only the JSON.\n{}"
)


def prompt_frame(message: Message, schema: Frame | None) -> Frame:
    content = [
        _file_block(part) if isinstance(part, File) else {"type": "text", "text": part.text}
        for part in message.parts
        if isinstance(part, File) or (isinstance(part, Text) and part.text.strip())
    ] or [{"type": "text", "text": message.text}]
    if schema is not None:  # the program silently drops one with a keyword that it does not know
        content.append({"type": "text", "text": _FORMAT.format(to_json(schema))})
    return {
        "type": "user",
        "uuid": str(uuid.uuid4()),  # The program skips a prompt whose id it has seen before.
        "message": {"role": "user", "content": content},
        "parent_tool_use_id": None,
        "client_composed": True,  # or `@path` in the text would send that file to the model
    }


def _file_block(file: File) -> Frame:
    if file.media_type.startswith("image/") or file.media_type == "application/pdf":
        source = {"type": "base64", "media_type": file.media_type, "data": base64_of(file)}
        return {"type": "image" if file.media_type[0] == "i" else "document", "source": source}
    return {"type": "text", "text": as_text(file)}


def as_text(file: File) -> str:
    try:
        return f"[{file.name or file.media_type}]\n{file.data.decode()}"
    except UnicodeDecodeError:
        return f"[{file.name or file.media_type} cannot be shown, because it is not UTF-8 text.]"


def read_part(block: Frame) -> Part | None:
    """A call has only the program's id so far."""
    match block.get("type"):
        case "text":
            return Text(text(block, "text"))
        case "thinking":
            return Thinking(text(block, "thinking"))
        case "tool_use":
            return ToolCall("", text(block, "name"), child(block, "input"), text(block, "id"))
    return None


def read_result(block: Frame, call: ToolCall, limit: int) -> ToolResult:
    items, files = children(block, "content"), []
    texts = [text(item, "text") for item in items if item.get("type") == "text"]
    for source in (child(item, "source") for item in items):
        if source.get("type") == "base64":
            with contextlib.suppress(ValueError):
                data = base64.b64decode(text(source, "data"))
                files.append(File(data, text(source, "media_type")))
    content = shorten(redact(text(block, "content") or "\n".join(texts)), limit)
    return ToolResult(call.id, call.name, content, block.get("is_error") is True, tuple(files))
