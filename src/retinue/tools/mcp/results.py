"""A server's result, as a model is given it."""

import re
from base64 import b64decode

from mcp import types

from retinue.messages.parts import File, ToolResult
from retinue.messages.text import to_json

# A provider refuses a request with a file that it cannot read, and the file would stay in history.
_READABLE = re.compile(r"image/(png|jpeg|gif|webp)$|application/(pdf|json)$|text/")


def result_of(result: types.CallToolResult) -> ToolResult:
    parts = [_part(block) for block in result.content]
    files = tuple(part for part in parts if isinstance(part, File))
    text = "\n".join(map(_text, parts))
    data = result.structured_content
    # The blocks repeat the data, so one of the two is enough. Blocks win if they hold files or an
    # error's explanation, or if the data only wraps their text.
    wraps_text = isinstance(data, dict) and list(data.values()) == [text]
    if data is not None and not (text and (files or result.is_error or wraps_text)):
        text = to_json(data)
    return ToolResult("", "", text, result.is_error, files)


def _part(block: types.ContentBlock) -> str | File:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[Resource {block.name}: {block.uri}] {block.description or ''}".rstrip()
    if not isinstance(block, types.EmbeddedResource):
        return _file(block.data, block.mime_type)
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    return _file(resource.blob, resource.mime_type, resource.uri.rpartition("/")[2])


def _file(encoded: str, media_type: str | None, name: str | None = None) -> str | File:
    if not (media_type and _READABLE.match(media_type)):
        return f"[A file was left out, because its type is {media_type or 'unknown'}.]"
    try:
        data = b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return "[A file was left out, because it is not valid base64.]"
    return File(data, media_type, name or None) if data else "[An empty file was left out.]"


def _text(part: str | File) -> str:
    return part if isinstance(part, str) else f"[Attached: {part.name or part.media_type}]"
