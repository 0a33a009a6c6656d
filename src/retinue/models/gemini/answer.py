"""A response's parts, put together from the pieces in its events.

An empty `Text` holds in its `native` what no other part can: a `signature` that came with no
text, the `file_signature` of the file before it, or a `part` of Gemini's own, such as code it ran.
"""

from typing import Any

import msgspec

from retinue.messages.parts import File, Part, Text, Thinking, ToolCall
from retinue.messages.text import to_json
from retinue.models.gemini.chunks import Candidate, FunctionCall, Piece
from retinue.models.model import ModelStream
from retinue.models.protocols.codec import read_call, storable

_NO_CONTENT = {"text", "thought", "thoughtSignature"}


class Answer:
    """Joins runs of text. A signed piece is never joined to another, as Gemini requires."""

    def __init__(self, stream: ModelStream) -> None:
        self._stream = stream
        self._parts: list[Part] = []
        self._run: list[str] = []
        self._run_kind: type[Text | Thinking] = Text
        self._titles: dict[str, str] = {}
        self._suggestions: str | None = None

    def add(self, candidate: Candidate) -> None:
        for wire in (candidate.content and candidate.content.parts) or ():
            self._add_piece(msgspec.convert(wire, Piece), wire)
        self._add_sources(candidate)

    def _add_piece(self, piece: Piece, wire: dict[str, Any]) -> None:
        signature = piece.thought_signature
        native = {"signature": signature} if signature else None
        if piece.function_call:
            self._append(_call(piece.function_call, native))
        elif piece.inline_data and not piece.thought:
            self._append(File(piece.inline_data.data, piece.inline_data.mime_type))
            if signature:
                self._append(Text("", {"file_signature": signature}))
        elif piece.text is not None or wire.keys() <= _NO_CONTENT:
            self._add_text(Thinking if piece.thought else Text, piece.text or "", native)
        else:
            self._append(Text("", storable({"part": wire})))

    def _add_text(
        self, kind: type[Text | Thinking], text: str, native: dict[str, Any] | None
    ) -> None:
        (self._stream.text if kind is Text else self._stream.thinking)(text)
        if native:
            self._append(kind(text, native))
        elif text:
            if kind is not self._run_kind:
                self._end_run()
            self._run_kind = kind
            self._run.append(text)

    def _append(self, part: Part) -> None:
        self._end_run()
        self._parts.append(part)

    def _end_run(self) -> None:
        if self._run:
            self._parts.append(self._run_kind("".join(self._run)))
            self._run = []

    def _add_sources(self, candidate: Candidate) -> None:
        grounding, quoted = candidate.grounding_metadata, candidate.citation_metadata
        sources = grounding.sources() if grounding else []
        for source in (*sources, *((quoted and quoted.citation_sources) or ())):
            if source.uri:
                self._titles.setdefault(source.uri, source.title or "")
        if grounding and grounding.search_entry_point:
            self._suggestions = grounding.search_entry_point.rendered_content

    def parts(self) -> list[Part]:
        """Sources belong to the whole answer, and go on its last visible text."""
        self._end_run()
        parts = self._parts.copy()
        if sources := self._sources():
            texts = [(i, p) for i, p in enumerate(parts) if isinstance(p, Text) and p.text]
            at, text = texts[-1] if texts else (len(parts), Text(""))
            parts[at : at + 1] = [Text(text.text, (text.native or {}) | sources)]
        return parts

    def _sources(self) -> dict[str, Any]:
        sources = {
            "citations": [{"url": url, "title": title} for url, title in self._titles.items()],
            "search_suggestions": self._suggestions,  # HTML, which Google asks apps to show
        }
        return {name: value for name, value in sources.items() if value}


def _call(call: FunctionCall, native: dict[str, Any] | None) -> ToolCall:
    return read_call(call.id or "", call.name or "", to_json(call.args), native)
