"""Parts, as the protocol's content blocks."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from retinue.messages.parts import File, Part, Text, Thinking
from retinue.models.protocols.codec import as_text, base64_of

Block: TypeAlias = dict[str, Any]

_IMAGES = ("image/jpeg", "image/png", "image/gif", "image/webp")


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def input_blocks(parts: Iterable[Part]) -> list[Block]:
    """What a user or a tool gave. Blank text is refused, so it is left out."""
    return [
        _file_block(part) if isinstance(part, File) else text_block(part.text)
        for part in parts
        if isinstance(part, File) or (isinstance(part, Text) and part.text.strip())
    ]


def _file_block(file: File) -> Block:
    if (text := as_text(file)) and text.strip():
        return text_block(text)
    kind = file.media_type.partition(";")[0].strip().lower().replace("/jpg", "/jpeg")
    if not file.data or kind not in (*_IMAGES, "application/pdf"):
        # Sent as it is, the file would fail this request and every later one.
        name = file.name or "A file"
        return text_block(f"[{name} ({kind}, {len(file.data)} bytes) cannot be shown to you.]")
    source = {"type": "base64", "media_type": kind, "data": base64_of(file)}
    if kind in _IMAGES:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, **({"title": file.name} if file.name else {})}


def thinking_block(part: Thinking) -> Block | None:
    """Thinking that was cut short has no signature, and is refused."""
    native = part.native or {}
    if "data" in native:
        return {"type": "redacted_thinking", "data": native["data"]}
    if signature := native.get("signature"):
        return {"type": "thinking", "thinking": part.text, "signature": signature}
    return None


def kept_citation(citation: Block) -> Block:
    """A cited document's title goes under `title` too, where readers look for any source's."""
    title = citation.get("document_title")
    return citation | {"title": title} if title else citation


def returned_citation(citation: Block) -> Block:
    """A request's citation of a document has fewer fields than a response's."""
    if "document_index" not in citation:
        return citation
    return {key: value for key, value in citation.items() if key not in ("title", "file_id")}
