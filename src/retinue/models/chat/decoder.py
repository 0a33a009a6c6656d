"""One response's events, read into a reply."""

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.messages.parts import Part, Text
from retinue.models.chat.calls import Calls
from retinue.models.chat.chunks import CHUNKS, Block, Chunk, Delta
from retinue.models.chat.reasoning import Reasoning
from retinue.models.model import ModelOutcome, ModelResponse, ModelStream
from retinue.models.openai.errors import BROKEN_FINISHES, FILTER, filtered, read_error
from retinue.models.protocols.codec import decode_chunk, json_or_text


class ChatDecoder:
    """Either `[DONE]` or a `finish_reason` completes a response: some servers send only one."""

    def __init__(self, stream: ModelStream, origin: str) -> None:
        self._stream = stream
        self._origin = origin
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._citations: list[dict[str, str]] = []
        self._reasoning = Reasoning()
        self._calls = Calls()
        self._finish: str | None = None
        self._failure: ModelFailure | RefusalFailure | None = None

    def feed(self, event: str, data: str) -> bool:
        if data.startswith("[DONE]"):
            self._finish = self._finish or "stop"
            return True
        chunk = decode_chunk(CHUNKS, event, data)
        self._read_chunk(chunk)
        if event == "error" or chunk.error or chunk.object == "error":
            self._failure = read_error(None, json_or_text(data))
        return self._failure is not None

    def _read_chunk(self, chunk: Chunk) -> None:
        groq = chunk.x_groq
        if tokens := chunk.usage or (groq and groq.usage):
            self._stream.report_usage(tokens.usage())
            if tokens.has_server_tools():
                self._stream._ran_tools()
        error = groq and groq.error
        for choice in chunk.choices or ():
            if not choice.index:  # `extra` can ask for several answers, and we take the first
                if choice.delta:
                    self._read_delta(choice.delta)
                self._finish = choice.finish_reason or self._finish
                error = error or choice.error
        if error:
            self._failure = read_error(None, {"error": error})

    def _read_delta(self, delta: Delta) -> None:
        self._read_reasoning(delta)
        if isinstance(delta.content, str):
            self._say(delta.content)
        elif delta.content:
            self._read_blocks(delta.content)
        if delta.refusal:
            self._refusal.append(delta.refusal)
        for call in delta.tool_calls or ():
            self._calls.add(call)
        if delta.executed_tools or delta.annotations:
            self._stream._ran_tools()
        for annotation in delta.annotations or ():
            if (cited := annotation.url_citation) and cited.url:
                self._citations.append({"url": cited.url, "title": cited.title or ""})

    def _read_reasoning(self, delta: Delta) -> None:
        """A server that fills several of these fields puts the same text in each."""
        details = delta.reasoning_details
        detailed = "".join(map(self._reasoning.add_detail, details)) if details else ""
        if delta.reasoning_content:
            self._think("reasoning_content", delta.reasoning_content)
        elif text := delta.reasoning or detailed:
            self._think("reasoning", text)

    def _read_blocks(self, blocks: list[Block]) -> None:
        for block in blocks:
            if thought := block.thinking:
                if not isinstance(thought, str):
                    thought = "".join(inner.text or "" for inner in thought)
                self._think("content", thought)
            elif block.text:
                self._say(block.text)

    def _say(self, text: str) -> None:
        self._text.append(text)
        self._stream.text(text)

    def _think(self, field: str, text: str) -> None:
        self._reasoning.add(field, text)
        self._stream.thinking(text)

    def reply(self) -> ModelOutcome | None:
        finish = self._finish
        if self._failure is not None or finish is None:
            return self._failure
        if finish in BROKEN_FINISHES:
            return ModelFailure(f"The provider broke off its answer ({finish}).", finish)
        refusal = "".join(self._refusal) or None
        if finish == FILTER:
            return filtered(refusal)
        if refusal:
            return RefusalFailure(text=refusal)
        is_cut = finish in ("length", "model_length")
        return ModelResponse(self._parts(), "max-output" if is_cut else "done", self._origin)

    def _parts(self) -> list[Part]:
        parts: list[Part] = []
        if thinking := self._reasoning.part():
            parts.append(thinking)
        if text := "".join(self._text):
            parts.append(Text(text, {"citations": self._citations} if self._citations else None))
        return [*parts, *self._calls.parts()]
