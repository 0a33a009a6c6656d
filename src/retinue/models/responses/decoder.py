"""One response's events, read into a reply."""

from typing import Any

from retinue.messages.failures import ModelFailure, RefusalFailure
from retinue.models.model import ModelOutcome, ModelResponse, ModelStream
from retinue.models.openai.errors import FILTER, filtered, read_error
from retinue.models.protocols.codec import decode_event, json_or_text
from retinue.models.responses.drafts import Channel
from retinue.models.responses.events import EVENTS, Event, Response
from retinue.models.responses.output import Output, kind_of

# Each of these has a `.delta` event and a `.done` event: the kind of item, and what it fills.
_STREAMED: dict[str, tuple[str, Channel]] = {
    "response.output_text": ("message", "text"),
    "response.refusal": ("message", "refusal"),
    "response.reasoning_summary_text": ("reasoning", "thinking"),
    "response.reasoning_text": ("reasoning", "thinking"),
    "response.function_call_arguments": ("function_call", "arguments"),
}
_ITEM = "response.output_item"
_ANNOTATION = "response.output_text.annotation"
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_ERRORS = ("error", "response.error")

# Stored without an answer, one of these would make the server reject every later request.
_UNANSWERABLE = {"computer_call", "local_shell_call", "apply_patch_call", "mcp_approval_request"}


class ResponsesDecoder:
    def __init__(self, stream: ModelStream, origin: str) -> None:
        self._stream = stream
        self._origin = origin
        self._output = Output(stream)
        self._reply: ModelOutcome | None = None

    def feed(self, event: str, data: str) -> bool:
        if data.startswith("[DONE]"):  # gateways add it, even to a stream that broke off
            return True
        fields = _decode(event, data)
        name = fields.type or event
        topic, _, stage = name.rpartition(".")
        if topic in _STREAMED:
            self._read_piece(topic, stage, fields)
        elif topic == _ITEM and fields.item:
            self._read_item(stage, fields.item, fields)
        elif topic == _ANNOTATION and fields.annotation:
            self._output.find("message", fields).annotations.append(fields.annotation)
        elif name in _ENDINGS:
            self._reply = self._conclude(stage, fields.response or Response())
        elif name in _ERRORS or (fields.error and not fields.type):
            self._reply = _failure(json_or_text(data))
        return self._reply is not None

    def reply(self) -> ModelOutcome | None:
        return self._reply

    def _read_piece(self, topic: str, stage: str, event: Event) -> None:
        kind, channel = _STREAMED[topic]
        block = (topic, event.summary_index or event.content_index or 0)
        if stage == "delta" and event.delta:
            self._output.find(kind, event).write(channel, block, event.delta)
        elif stage == "done" and (whole := event.text or event.refusal or event.arguments):
            draft = self._output.find(kind, event)
            if not draft.done and block not in draft.blocks:
                draft.write(channel, block, whole)

    def _read_item(self, stage: str, item: dict[str, Any], event: Event) -> None:
        if stage == "added":
            self._output.start(kind_of(item), event).update(item)
        elif stage == "done":
            self._output.find(kind_of(item), event).finish(item)

    def _conclude(self, ending: str, response: Response) -> ModelOutcome:
        if response.usage:
            self._stream.report_usage(response.usage.usage())
        if response.error or ending == "failed" or response.status in ("failed", "cancelled"):
            return _failure({"error": response.error or "The provider broke off its answer."})
        self._output.complete(response.output or [])
        drafts = self._output.drafts
        refusal = "".join(draft.text("refusal") for draft in drafts) or None
        if response.incomplete_details and response.incomplete_details.reason == FILTER:
            return filtered(refusal)
        if refusal:
            return RefusalFailure(text=refusal)
        if asked := _UNANSWERABLE.intersection(draft.kind for draft in drafts):
            message = f"The model sent {min(asked)}, which Retinue cannot answer."
            advice = "Offer only provider tools that run at the provider and need no approval."
            return ModelFailure(f"{message} {advice}", "unsupported_tool")
        if any(draft.kind.endswith("_call") and draft.kind != "function_call" for draft in drafts):
            self._stream._ran_tools()
        parts = [part for draft in drafts if (part := draft.part())]
        is_cut = "incomplete" in (ending, response.status)
        return ModelResponse(parts, "max-output" if is_cut else "done", self._origin)


def _decode(name: str, data: str) -> Event:
    """An event that we do not read may hold anything."""
    try:
        return decode_event(EVENTS, data)
    except ValueError:
        body = json_or_text(data)
        name = str(body.get("type", name)) if isinstance(body, dict) else name
        topic, _, stage = name.rpartition(".")
        is_piece = topic in (*_STREAMED, _ITEM) and stage in ("added", "delta", "done")
        if is_piece or name in (*_ENDINGS, "message"):
            raise
        return Event(name)


def _failure(body: Any) -> ModelFailure | RefusalFailure:
    if isinstance(body, dict) and not body.get("error"):
        # The error's fields are the event's own, whose `type` is not the error's.
        body = {"error": {name: value for name, value in body.items() if name != "type"}}
    return read_error(None, body)
