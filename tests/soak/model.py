"""The one model of all agents. It acts out each turn's plan, here or through the provider."""

import attrs
import msgspec

from retinue import Usage
from retinue.models import ModelResponse
from tests.guarantees import checks
from tests.guarantees.models import TeamModel
from tests.guarantees.program import Step
from tests.soak.plans import Remote


class SoakModel(TeamModel):
    def __init__(self, ledger, make_call, provider):
        super().__init__(ledger, make_call)
        self._provider = provider

    async def respond(self, request, stream):
        ledger = self._ledger
        entry = ledger.turn_of(request.system, request.messages)
        checks.paired(ledger, request.messages)
        latest = msgspec.json.encode(request.messages[-2:])  # the rest is read before it is cut
        checks.private_to(ledger, entry.actor, latest)
        checks.spend(ledger, entry, "requests")
        entry.requests += 1
        step = entry.steps.pop(0) if entry.steps else Step("answer")
        if isinstance(step, Remote):
            return await self._ask_provider(entry, step, request, stream)
        entry.add_tokens(107)
        stream.report_usage(Usage(input_tokens=100, output_tokens=7))
        stream.text(entry.secret)
        await ledger.take(entry, step.time)
        return self._reply(entry, step.reply)

    async def _ask_provider(self, entry, step, request, stream):
        options = attrs.evolve(request.options, extra={"user": entry.prompt})
        request = msgspec.structs.replace(request, options=options)
        expecting = self._provider.expecting(entry, step.faults, self._reply(entry, step.reply))
        with self._ledger.running(entry), expecting:
            reply = await self._provider.model.respond(request, stream)
        outcome = "answered" if isinstance(reply, ModelResponse) else reply.type
        self._ledger.counts[f"HTTP request: {outcome}"] += 1
        return reply
