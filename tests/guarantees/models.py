"""The models and compactors that act out a program's steps, and write in the ledger."""

from retinue import (
    Message,
    ModelFailure,
    PromptCompactor,
    RefusalFailure,
    Text,
    Thinking,
    ToolCall,
    Usage,
)
from retinue.models import Model, ModelResponse
from tests.guarantees import checks
from tests.guarantees.program import Step


class PlannedCrash(Exception):
    pass


class TeamModel(Model):
    """One model for the whole team. The system prompt says who asks, and the input which turn."""

    def __init__(self, ledger, make_call):
        self._ledger = ledger
        self._make_call = make_call

    async def respond(self, request, stream):
        actor, speaker = request.system.split(" as ")
        entry = self._ledger.turn_of(actor, request.messages)
        checks.request_made(self._ledger, entry, speaker, request.messages)
        self._ledger.heard.update(message.text for message in request.messages)
        step = entry.steps.pop(0) if entry.steps else Step("answer")
        await _work_on_request(self._ledger, entry, stream, step.time)
        return self._reply(entry, step.reply)

    def _reply(self, entry, reply):
        match reply:
            case "answer":
                return ModelResponse([Text(f"The answer to {entry.prompt}.")])
            case "failure":
                return ModelFailure("Overloaded.", "overloaded", 529)
            case "overflow":
                return ModelFailure("The prompt is too long.", "invalid_request_error", 400)
            case "refusal":
                return RefusalFailure(text=entry.secret)
            case "crash":
                raise PlannedCrash
        # Not as text: that of a turn's last step is its answer if it is stopped there.
        calls = [self._make_call(entry, plan) for plan in reply]
        return ModelResponse([Thinking(entry.secret), *calls])


class Compactor:
    """Keeps only the turn's input and the user messages that are not yet answered."""

    def __init__(self, ledger, plan, actor):
        self.threshold_tokens = plan.threshold
        self._ledger = ledger
        self._plan = plan
        self._actor = actor  # a function, since a subagent is named when it is called

    async def __call__(self, messages):
        ledger, plan = self._ledger, self._plan
        entry = ledger.turn_of(self._actor(), messages)
        checks.history(ledger, entry.actor, messages)
        await ledger.take(entry, plan.time)
        await ledger.host.heed_cancel()
        if plan.kind == "failing":
            raise ValueError("No summary today.")
        if plan.kind == "invalid":
            return [*messages, Message("assistant", (ToolCall("lone", "work", {}),))]
        summary = await self._summary(entry, messages) if plan.kind == "summarising" else []
        cut = max((n + 1 for n, m in enumerate(messages) if m.role != "user"), default=0)
        ledger.dropped[entry.actor] += [m for m in messages[:cut] if m.text != entry.prompt]
        return [*summary, *(m for m in messages[:cut] if m.text == entry.prompt), *messages[cut:]]

    async def _summary(self, entry, messages):
        model = _SummaryModel(self._ledger, entry, self._plan.time)
        compacted = await PromptCompactor(model, threshold_tokens=1)(messages)
        return [message for message in compacted if message not in messages]


class _SummaryModel(Model):
    def __init__(self, ledger, entry, time):
        self._ledger, self._entry, self._time = ledger, entry, time

    async def respond(self, request, stream):
        await _work_on_request(self._ledger, self._entry, stream, self._time)
        return ModelResponse([Text("Much has happened.")])


async def _work_on_request(ledger, entry, stream, time):
    if entry.is_delegated and not entry.requests:
        checks.spend(ledger, entry.owner, "tool_calls")
    checks.spend(ledger, entry, "requests")
    entry.requests += 1
    usage = Usage(input_tokens=100)
    try:
        stream.report_usage(usage)
        stream.text(entry.secret)
        await ledger.take(entry, time)
        usage = Usage(input_tokens=100, output_tokens=7)
        stream.report_usage(usage)
    finally:
        ledger.add_tokens(entry, usage.total_tokens)
