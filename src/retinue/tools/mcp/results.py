"""A server's result, as a model is given it."""

import re
from base64 import b64decode

from mcp import types

from retinue.messages.parts import File, ToolResult
from retinue.messages.text import to_json

# A provider refuses a request with a file that it cannot read, and the file would stay in history.
_DOCUMENT = re.compile(r"application/(pdf|json)$|text/")
_IMAGE_STARTS = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}
_MAX_IMAGE_MIB = 5  # both as base64
_MAX_DOCUMENT_MIB = 20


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
    if result.is_error and not text:
        text = "The tool failed, and gave no reason."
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


def _file(encoded: str, label: str | None, name: str | None = None) -> str | File:
    media_type = (label or "unknown").partition(";")[0].strip().lower()
    is_image = media_type.startswith("image/")
    if not (is_image or _DOCUMENT.match(media_type)):
        return _left_out(f"its type is {media_type}")
    if len(encoded) > (limit := _MAX_IMAGE_MIB if is_image else _MAX_DOCUMENT_MIB) * 2**20:
        return _left_out(f"it is over {limit} MiB")
    try:
        data = b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return _left_out("it is not valid base64")
    if not data:
        return _left_out("it is empty")
    return _image(data, name or None) if is_image else File(data, media_type, name or None)


def _image(data: bytes, name: str | None) -> str | File:
    """A server's label often comes from a file's name, but a provider checks the bytes."""
    for media_type, start in _IMAGE_STARTS.items():
        if re.match(start, data):
            return File(data, media_type, name)
    return _left_out("it is not a PNG, JPEG, GIF or WebP image")


def _left_out(reason: str) -> str:
    return f"[A file was left out, because {reason}.]"


def _text(part: str | File) -> str:
    return part if isinstance(part, str) else f"[Attached: {part.name or part.media_type}]"
