"""One response's events, read into a reply."""

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.models.gemini.answer import Answer
from retinue.models.gemini.chunks import CHUNKS, Candidate, Chunk
from retinue.models.gemini.errors import read_failure
from retinue.models.model import Finish, ModelOutcome, ModelResponse, ModelStream
from retinue.models.protocols.codec import decode_chunk, json_or_text, tokens

_ANSWERS: dict[str, Finish] = {
    "STOP": "done",
    "MAX_TOKENS": "max-output",
    "CONTINUATION": "max-output",  # the server's own limit on one response
}
_REFUSALS = {
    "SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "LANGUAGE", "ESCALATION",
    "MODEL_ARMOR", "IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION",
}  # fmt: skip


class GeminiDecoder:
    """A `finishReason` completes a response. Usage may follow it, so reading goes on to the end."""

    def __init__(self, stream: ModelStream, origin: str) -> None:
        self._stream = stream
        self._origin = origin
        self._answer = Answer(stream)
        self._first_prompt = 0
        self._finish: str | None = None
        self._finish_message: str | None = None
        self._failure: ModelFailure | RefusalFailure | None = None

    def feed(self, event: str, data: str) -> bool:
        if data.startswith("[DONE]"):  # some gateways add it
            return True
        chunk = decode_chunk(CHUNKS, event, data)
        self._read_chunk(chunk)
        if event == "error" or chunk.error:
            self._failure = read_failure(None, json_or_text(data))
        return self._failure is not None

    def _read_chunk(self, chunk: Chunk) -> None:
        if (counts := chunk.usage_metadata) and (usage := counts.usage()).total_tokens:
            self._stream.report_usage(usage)
            self._first_prompt = self._first_prompt or tokens(counts.prompt_token_count)
            if counts.tool_use_prompt_token_count:
                self._stream._ran_tools(self._first_prompt)
        if chunk.prompt_feedback and (reason := chunk.prompt_feedback.block_reason):
            message = f"The provider blocked the prompt ({reason})."
            self._failure = RefusalFailure(message, category=reason)
        for candidate in chunk.candidates or ():
            if not candidate.index:  # `extra` can ask for several answers, and we take the first
                self._read_candidate(candidate)

    def _read_candidate(self, candidate: Candidate) -> None:
        self._answer.add(candidate)
        if candidate.grounding_metadata and candidate.grounding_metadata.sources():
            self._stream._ran_tools(self._first_prompt)
        if candidate.finish_reason and candidate.finish_reason != "FINISH_REASON_UNSPECIFIED":
            self._finish, self._finish_message = candidate.finish_reason, candidate.finish_message

    def reply(self) -> ModelOutcome | None:
        finish = self._finish
        if self._failure is not None or finish is None:
            return self._failure
        if finish in _ANSWERS:
            return ModelResponse(self._answer.parts(), _ANSWERS[finish], self._origin)
        if finish in _REFUSALS:
            return RefusalFailure(f"The provider blocked the answer ({finish}).", category=finish)
        # `finishMessage` can quote the model, so it stays out of our message.
        raw = {"finishReason": finish, "finishMessage": self._finish_message}
        return ModelFailure(f"The provider broke off its answer ({finish}).", finish, raw=raw)
