"""What a front end posts. Fields that are not named here are passed over."""

from typing import Annotated, Any, Literal

import msgspec

from retinue.agents.instruct import Instruct
from retinue.durable.names import MAX_LENGTH
from retinue.messages.approvals import Decision, Deny
from retinue.messages.parts import File
from retinue.serve.refusals import bad_request

_Id = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_LENGTH)]


class _Camel(msgspec.Struct, frozen=True, rename="camel"):
    pass


class RunSource(_Camel, frozen=True):
    """Only `data`, whose `value` is base64, can be sent to an agent."""

    type: Literal["data", "url", "file"]
    value: str
    mime_type: str = "application/octet-stream"


class RunPart(_Camel, frozen=True):
    """A piece of a message: `text`, or a file with a `source`."""

    type: str
    text: str = ""
    source: RunSource | None = None


class RunCall(_Camel, frozen=True):
    """A tool call that the front end has been shown."""

    id: str


class RunMessage(_Camel, frozen=True):
    """One message of the front end's copy of the conversation."""

    id: _Id
    role: Literal["developer", "system", "assistant", "user", "tool", "activity", "reasoning"]
    content: str | list[RunPart] | dict[str, Any] | None = None
    tool_calls: list[RunCall] | None = None


class RunApproval(_Camel, frozen=True, forbid_unknown_fields=True):
    """Whether the call may run. The model is told the `reason` of a denial."""

    approved: bool
    reason: str | None = None


class RunResolved(_Camel, frozen=True, tag_field="status", tag="resolved"):
    """The answer to an interrupt."""

    interrupt_id: str
    payload: RunApproval

    def decision(self) -> Decision:
        return self.payload.approved or Deny(self.payload.reason or "")


class RunCancelled(_Camel, frozen=True, tag_field="status", tag="cancelled"):
    """An interrupt that its user dismissed."""

    interrupt_id: str

    def decision(self) -> Decision:
        return Deny("the user dismissed the request.")


class RunAgentInput(_Camel, frozen=True):
    """AG-UI's request. Of `messages`, only the last one from the user goes to the agent."""

    thread_id: _Id
    run_id: str
    messages: list[RunMessage]
    context: list[dict[str, Any]] | None = None
    state: Any = None
    forwarded_props: Any = None
    resume: list[RunResolved | RunCancelled] | None = None

    def question(self) -> RunMessage | None:
        """The user's last message."""
        return next((each for each in reversed(self.messages) if each.role == "user"), None)

    def is_asking(self) -> bool:
        """Whether nothing has come of that message yet."""
        said = [each.role for each in self.messages if each.role not in ("system", "developer")]
        return not self.resume and said[-1:] == ["user"]

    def prompt(self, question: RunMessage) -> Instruct:
        field, content = f"messages[{self.messages.index(question)}].content", question.content
        parts = [RunPart("text", content)] if isinstance(content, str) else content
        if not isinstance(parts, list):
            raise bad_request(field, "A user's message holds text, or a list of parts.")
        text = "\n".join(part.text for part in parts if part.type == "text")
        files = [_file(p, f"{field}[{n}].source") for n, p in enumerate(parts) if p.type != "text"]
        return Instruct(text, files=files, vars="optional")

    def turn_context(self) -> dict[str, Any]:
        given = {"context": self.context or [], "state": self.state}
        return {"ag_ui": given | {"forwardedProps": self.forwarded_props}}

    def decisions(self) -> dict[str, Decision]:
        return {entry.interrupt_id: entry.decision() for entry in self.resume or ()}


def _file(part: RunPart, field: str) -> File:
    if part.source is None or part.source.type != "data":
        message = 'The server fetches nothing. Send the file itself, in a source of type "data".'
        raise bad_request(field, message)
    try:
        return File(msgspec.convert(part.source.value, bytes), part.source.mime_type)
    except msgspec.ValidationError:
        raise bad_request(f"{field}.value", "A file's value must be base64 alone.") from None
