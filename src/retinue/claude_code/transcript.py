"""What a conversation keeps from one process to the next. It is all in the agent's records."""

import re
from collections.abc import Callable, Iterable

import attrs
from msgspec.structs import replace

from retinue.agents import records
from retinue.agents.budgets import take_tool_call
from retinue.agents.records import Linked
from retinue.agents.turn import ActiveTurn
from retinue.claude_code.frames import (
    PREFIX,
    Frame,
    amount,
    child,
    children,
    count,
    read_part,
    read_result,
    text,
)
from retinue.messages.events import RequestRetried, TextDelta, ThinkingDelta
from retinue.messages.failures import ModelFailure
from retinue.messages.parts import Message, Part, Text, ToolCall
from retinue.messages.text import to_json
from retinue.messages.usage import NO_USAGE, Usage

# Any other id might not fit on a command line, and then no later process could start.
_ID = re.compile(r"[ -~]{1,1000}")


class Session:
    """One turn's view of the program's session, which began as `origin` if that is given.

    An origin that other agents may start from too is `shared`, and this one then branches off.
    """

    def __init__(self, turn: ActiveTurn, origin: str | None, *, shared: bool) -> None:
        self._turn = turn
        self._origin = origin
        self._shared = shared

    @property
    def link(self) -> Linked:
        return self._turn.conversation.link or Linked()

    def record(self, **changes: object) -> None:
        if (link := replace(self.link, **changes)) != self.link:
            self._turn.commit(link)

    def flags(self) -> list[str]:
        if self.link.session_id is not None:
            return [f"--resume={self.link.session_id}"]
        if self._origin is None:
            return []
        return [f"--resume={self._origin}", *(["--fork-session"] if self._shared else [])]

    def adopt(self, id: str) -> None:
        if _ID.fullmatch(id):
            self.record(session_id=id, saved=self.link.saved or id == self._origin)

    async def announce_prompt(self) -> None:
        """The program may act on a prompt at once, so the store must hear of it first (G7)."""
        journal = self._turn.journal
        if journal.is_stored:
            await journal.proceed()
            self.record(unanswered=self._turn.job.id)
            await journal.sync()

    def forget_if_never_saved(self, result: Frame) -> bool:
        """Start anew if a run failed only for want of a conversation that had hardly begun."""
        missing = result.get("startup_failure_reason") == "resume_target_not_found"
        if missing and self.link.session_id is not None and not self.link.saved:
            self.record(session_id=None)
            return True
        return False


# FOLD: Counting each token once (G5), though the program reports most of them several times.

_TOKENS = (
    "input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens",
)  # fmt: skip


class Spending:
    """Tokens are spent as each request streams. The result adds the rest, and the dollars."""

    def __init__(self, spend: Callable[[Usage], None], session: Session) -> None:
        self._spend = spend
        self._session = session
        self._requests: dict[str, Usage] = {}  # by message id

    def of_request(self, message_id: str) -> Usage:
        return self._requests.get(message_id, NO_USAGE)

    def note(self, message_id: str, model: str, figures: Frame) -> None:
        """Take the figures of one request so far."""
        known = self.of_request(message_id)
        more = _tokens(_minus, _of_message(figures), known)
        more = _for(model, replace(more, requests=1 - known.requests))
        self._requests[message_id] = known + more
        self._spend(more)

    def settle(self, result: Frame) -> None:
        counted = _sum(self._requests.values())
        self._requests.clear()  # Another result follows if this one ended a turn of its own.
        reported = self._reported(result, next(iter(counted.by_model), "claude-code"))
        # A model can have another name here, so it is the total that bounds what is left.
        left = _tokens(_minus, _sum(reported.values()), counted)
        for model, usage in reported.items():
            more = _tokens(min, left, _tokens(_minus, usage, counted.by_model.get(model, NO_USAGE)))
            left = _tokens(_minus, left, more)
            self._spend(_for(model, replace(more, usd=usage.usd)))
        if total := amount(result, "total_cost_usd"):
            self._session.record(usd=total)

    def _reported(self, result: Frame, main_model: str) -> dict[str, Usage]:
        """This run's own figures. `total_cost_usd` runs on, even from an earlier process."""
        if isinstance(models := result.get("model_usage_since_last_result"), dict):
            return {model: _of_model(child(models, model)) for model in models}
        total, before = amount(result, "total_cost_usd"), self._session.link.usd
        usd = total - before if total >= before else total
        usage = replace(_of_message(child(result, "usage")), usd=usd)
        return {main_model: usage} if usd or usage.total_tokens else {}


def model_of(message: Frame) -> str:
    return text(message, "model") or "claude-code"


def _of_message(usage: Frame) -> Usage:
    read = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    thinking = count(child(usage, "output_tokens_details"), "thinking_tokens")
    inputs = count(usage, "input_tokens") + read + written
    return Usage(inputs, count(usage, "output_tokens"), 0, read, written, thinking)


def _of_model(usage: Frame) -> Usage:
    read, written = count(usage, "cacheReadInputTokens"), count(usage, "cacheCreationInputTokens")
    inputs, outputs = count(usage, "inputTokens") + read + written, count(usage, "outputTokens")
    thinking = count(usage, "thinkingTokens")
    return Usage(inputs, outputs, 0, read, written, thinking, amount(usage, "costUSD"))


def _tokens(combine: Callable[[int, int], int], first: Usage, second: Usage) -> Usage:
    counts = {name: combine(getattr(first, name), getattr(second, name)) for name in _TOKENS}
    return replace(NO_USAGE, **counts)


def _minus(first: int, second: int) -> int:
    return max(0, first - second)


def _sum(usages: Iterable[Usage]) -> Usage:
    return sum(usages, NO_USAGE)


def _for(model: str, usage: Usage) -> Usage:
    return replace(usage, by_model={model: usage})


# FOLD: From the program's frames to a turn's records, events and usage. No I/O.

_OUTPUT_TOOL = "StructuredOutput"


@attrs.define
class _Draft:
    """A step. The program sends its message a block at a time."""

    id: str
    model: str
    streamed: bool
    whole: bool
    parts: list[Part] = attrs.Factory(list)
    deltas: list[str] = attrs.Factory(list)  # the text of a block that has not come yet


class Transcript:
    def __init__(self, turn: ActiveTurn, spending: Spending) -> None:
        self._turn = turn
        self._spending = spending
        self._draft: _Draft | None = None
        self.calls: dict[str, ToolCall] = {}
        """The latest step's calls by the program's id, until something takes on their result."""

    @property
    def streaming(self) -> bool:
        """Whether more of a step is sure to come."""
        return self._draft is not None and self._draft.streamed

    def count(self, frame: Frame) -> None:
        """Take a frame's usage, and nothing of what it says."""
        if frame.get("type") == "assistant" and _is_from_model(frame):
            message = child(frame, "message")
            self._spending.note(text(message, "id"), model_of(message), child(message, "usage"))

    def read(self, frame: Frame) -> None:
        kind, message = frame.get("type"), child(frame, "message")
        self.count(frame)
        if frame.get("parent_tool_use_id"):
            return  # the conversation of one of the program's own subagents (G4)
        if kind == "stream_event":
            self._read_event(child(frame, "event"))
        elif kind == "assistant" and _is_from_model(frame):
            self._read_blocks(message, cut=frame.get("aborted") is True)
        elif kind == "user":
            self._read_results(message)
        elif kind == "system" and frame.get("subtype") == "api_retry":
            self._read_retry(frame)

    def end_step(self) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            return
        if draft.deltas:
            draft.parts.append(Text("".join(draft.deltas)))
        message = Message("assistant", tuple(draft.parts))
        if draft.whole or message.calls:  # which may have run, so they belong in the history
            self._commit(message, draft.id)
        elif message.parts and not self._turn.is_checked:
            self._turn.partial = message

    def conclude(self, result: Frame) -> None:
        """Have the history end with the answer that a successful `result` gives."""
        turn, step, output = self._turn, self._turn.progress.step, result.get("structured_output")
        turn.cut_calls("Claude Code ended its run")
        answer = text(result, "result") if output is None else to_json(output)
        final = records.Stepped(Message("assistant", (Text(answer),)), "done", 0)
        said = step and turn.progress.has_concluded and step.message.text and not step.message.calls
        if turn.is_checked:
            last, usage = turn.held or (final, NO_USAGE)
            turn.offer_step(last if output is None and last.message.text else final, usage)
        elif output is not None or not said:
            turn.commit(final)
        if result.get("stop_reason") == "max_tokens":
            turn.stop("max-output")

    def _read_event(self, event: Frame) -> None:
        kind, delta, draft = event.get("type"), child(event, "delta"), self._draft
        if kind == "message_start":
            message = child(event, "message")
            draft = self._begin(message, streamed=True)
            self._spending.note(draft.id, draft.model, child(message, "usage"))
        elif draft is None:
            return
        elif kind == "message_delta":
            draft.whole = bool(delta.get("stop_reason"))
            self._spending.note(draft.id, draft.model, child(event, "usage"))
        elif kind == "message_stop":
            self.end_step()
        elif piece := text(delta, "text"):
            draft.deltas.append(piece)
            self._show(TextDelta, piece)
        elif piece := text(delta, "thinking"):
            self._show(ThinkingDelta, piece)

    def _show(self, delta: type[TextDelta | ThinkingDelta], piece: str) -> None:
        if not self._turn.is_checked:
            job = self._turn.job
            job.emit(delta(job.path, job.call_id, piece))

    def _begin(self, message: Frame, *, streamed: bool) -> _Draft:
        self.end_step()
        self._draft = _Draft(text(message, "id"), model_of(message), streamed, whole=not streamed)
        return self._draft

    def _read_blocks(self, message: Frame, *, cut: bool) -> None:
        draft = self._draft
        if draft is None or draft.id != text(message, "id"):
            draft = self._begin(message, streamed=False)
        draft.whole &= not cut
        draft.deltas.clear()
        for part in filter(None, map(read_part, children(message, "content"))):
            draft.parts.append(part)
            if isinstance(part, Text) and not draft.streamed:
                self._show(TextDelta, part.text)

    def _read_results(self, message: Frame) -> None:
        self.end_step()
        turn = self._turn
        for block in children(message, "content"):
            if call := self.calls.pop(text(block, "tool_use_id"), None):
                if call.id not in turn.progress.running:
                    turn.start_call(call, call)
                turn.add_result(read_result(block, call, turn.limits.max_result_chars))

    def _read_retry(self, frame: Frame) -> None:
        job, kind = self._turn.job, text(frame, "error") or None
        status = count(frame, "error_status") or None
        failure = ModelFailure(f"A request of Claude Code failed: {kind}.", kind, status)
        job.emit(
            RequestRetried(job.path, job.call_id, failure, amount(frame, "retry_delay_ms") / 1000)
        )

    def _commit(self, written: Message, message_id: str) -> None:
        turn, job = self._turn, self._turn.job
        turn.cut_calls("Claude Code went on")
        if turn.is_checked and any(call.name == _OUTPUT_TOOL for call in written.calls):
            written = _without_answer(written)
        step_id = f"{job.id}.{turn.progress.steps + 1}"
        ids = (f"{step_id}.{n}" for n in range(1, len(written.parts) + 1))
        parts = [
            replace(part, id=next(ids), name=part.name.removeprefix(PREFIX))
            if isinstance(part, ToolCall)
            else part
            for part in written.parts
        ]
        message, usage = Message("assistant", tuple(parts)), self._spending.of_request(message_id)
        turn.partial = None
        turn.offer_step(records.Stepped(message, "done", usage.total_tokens), usage)
        self.calls = {call.wire_id or "": call for call in message.calls}
        for call, as_written in zip(message.calls, written.calls, strict=True):
            if not as_written.name.startswith(PREFIX):
                self._start_builtin(call)

    def _start_builtin(self, call: ToolCall) -> None:
        turn = self._turn
        turn.start_call(call, call)
        if call.name != _OUTPUT_TOOL and not take_tool_call(turn.meters):
            turn.stop("budget")


def _without_answer(message: Message) -> Message:
    """A step that hands in typed output, less that output and the words around it."""
    calls = [replace(c, arguments={}) if c.name == _OUTPUT_TOOL else c for c in message.calls]
    return Message("assistant", tuple(calls))


def _is_from_model(frame: Frame) -> bool:
    """The program also words its own errors as the assistant's."""
    return child(frame, "message").get("model") != "<synthetic>"
