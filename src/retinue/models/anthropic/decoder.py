"""One response's events, read into a reply."""

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.models.anthropic.content import Block
from retinue.models.anthropic.draft import Draft
from retinue.models.anthropic.errors import SCHEMA_BROKEN
from retinue.models.anthropic.events import EVENTS, Ending, Event, StopDetails, Tokens
from retinue.models.model import Finish, ModelOutcome, ModelResponse, ModelStream
from retinue.models.protocols.codec import decode_event, json_or_text
from retinue.models.wire.errors import read_failure

_READ = ("message_start", "content_block_start", "content_block_delta", "message_delta")
_FINISHES: dict[str | None, Finish] = {
    "max_tokens": "max-output",
    "model_context_window_exceeded": "max-output",
    "server_timeout": "max-output",
    "pause_turn": "pause",
    "compaction": "pause",
}


class MessagesDecoder:
    """Only `message_stop` completes a response."""

    def __init__(self, stream: ModelStream, origin: str) -> None:
        self._stream = stream
        self._origin = origin
        self._drafts: list[Draft] = []
        self._by_index: dict[int, Draft] = {}
        self._tokens = Tokens()
        self._first_prompt = 0
        self._ending = Ending()
        self._reply: ModelOutcome | None = None

    def feed(self, event: str, data: str) -> bool:
        if event == "message":  # some gateways drop the names
            event = _type_in(data)
        if event in _READ:
            self._read(event, decode_event(EVENTS, data))
        elif event == "message_stop":
            self._reply = self._finish()
        elif event == "error":
            self._reply = read_failure(None, json_or_text(data))
        return self._reply is not None

    def reply(self) -> ModelOutcome | None:
        return self._reply

    def _read(self, name: str, event: Event) -> None:
        if name == "content_block_delta" and event.delta:
            if event.index not in self._by_index:
                raise ValueError(f"block {event.index} has a delta and no start")
            self._by_index[event.index].add(event.delta)
        elif event.content_block:
            self._start(event.index, event.content_block)
        elif event.message:
            self._update(event.message, event.message.usage)
            self._first_prompt = self._tokens.usage().input_tokens
            for index, block in enumerate(event.message.content or ()):
                self._start(index, block)
        else:
            self._update(event.delta or Ending(), event.usage)

    def _start(self, index: int, block: Block) -> None:
        self._by_index[index] = draft = Draft(block, self._stream)
        self._drafts.append(draft)
        if str(block.get("type")).endswith("_tool_result"):
            self._stream._ran_tools(self._first_prompt)

    def _update(self, ending: Ending, tokens: Tokens | None) -> None:
        self._ending = Ending(
            ending.stop_reason or self._ending.stop_reason,
            ending.stop_details or self._ending.stop_details,
            ending.container or self._ending.container,
        )
        if tokens:
            self._tokens.update(tokens)
            self._stream.report_usage(self._tokens.usage())

    def _finish(self) -> ModelOutcome:
        ending = self._ending
        if ending.stop_reason == "refusal":
            details = ending.stop_details or StopDetails()
            return RefusalFailure(text=details.explanation, category=details.category)
        if ending.stop_reason == SCHEMA_BROKEN:
            return ModelFailure("The provider could not keep to the schema.", SCHEMA_BROKEN)
        if own := [each for each in self._tokens.iterations or () if each.type == "message"]:
            self._stream._ended_at(own[-1].usage().total_tokens)
        finish = _FINISHES.get(ending.stop_reason, "done")
        container = ending.container.id if ending.container else None
        cut = self._drafts[-1:] if finish == "max-output" else []
        parts = [draft.part(is_cut=draft in cut, container=container) for draft in self._drafts]
        return ModelResponse([part for part in parts if part], finish, self._origin)


def _type_in(data: str) -> str:
    event = json_or_text(data)
    if not isinstance(event, dict):
        raise ValueError("an event is not a JSON object")
    return "error" if event.get("error") else str(event.get("type"))
