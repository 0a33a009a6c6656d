"""The agents, model and tools that act out a program's steps, and write in the ledger."""

from contextlib import asynccontextmanager, contextmanager

import trio

from retinue import (
    Agent,
    DeadlockError,
    Limits,
    ModelFailure,
    RefusalFailure,
    Text,
    Thinking,
    ToolContext,
    ToolFatalError,
    Usage,
    subagent,
)
from retinue.models import Model, ModelResponse
from retinue.testing import call
from tests.guarantees import checks
from tests.guarantees.program import Consult, Delegate, Step, Work


class PlannedCrash(Exception):
    pass


class Cast(Model):
    """One model for the whole team. It knows a turn by its prompt."""

    def __init__(self, program, ledger):
        self.ledger = ledger
        self._planned = []  # the calls that were asked for, each with its turn
        helper = subagent(
            lambda: self._agent("helper", program.subagent), name="helper", description="Help."
        )
        self._tools = [self.work, self.consult, helper]
        self.team = [self._agent(f"agent{n}", member) for n, member in enumerate(program.team)]

    def agent(self, number):
        return self.team[number % len(self.team)]

    def _agent(self, name, member):
        agent = _Tracked(
            self,
            name=name,
            system=lambda ctx: ctx.path[-1],  # tells the model who is asking
            tools=self._tools,
            limits=Limits(timeout=member.timeout),
        )
        agent.ledger, agent.teardown = self.ledger, member.teardown
        return agent

    # The model.

    async def respond(self, request, stream):
        prompt = next(m.text for m in reversed(request.messages) if m.role == "user")
        entry = self.ledger.entries[prompt]
        entry.actor, self.ledger.current[request.system] = request.system, entry
        checks.history(self.ledger, entry.actor, request.messages)
        step = entry.steps.pop(0) if entry.steps else Step("answer")

        entry.requests += 1
        entry.tokens += 100
        stream.report_usage(Usage(input_tokens=100))
        stream.text(entry.secret)
        await self._take(entry, step.time)
        entry.tokens += 7
        stream.report_usage(Usage(input_tokens=100, output_tokens=7))
        return self._reply(entry, step.reply)

    def _reply(self, entry, reply):
        match reply:
            case "answer":
                return ModelResponse([Text(f"The answer to {entry.prompt}.")])
            case "failure":
                return ModelFailure("Overloaded.", "overloaded", 529)
            case "refusal":
                return RefusalFailure(text=entry.secret)
            case "crash":
                raise PlannedCrash
        # Not as text: that of a turn's last step is its answer if it is stopped there.
        return ModelResponse([Thinking(entry.secret), *(self._call(entry, plan) for plan in reply)])

    def _call(self, entry, plan):
        if isinstance(plan, Delegate):
            return call("helper", task=self.ledger.open(plan.steps, owner=entry).prompt)
        self._planned.append((entry, plan))
        name = {Work: "work", Consult: "consult"}[type(plan)]
        return call(name, number=len(self._planned) - 1, note=entry.secret)

    # The tools.

    async def work(self, ctx: ToolContext, number: int, note: str) -> str:
        entry, plan = self._planned[number]
        entry.calls[ctx.call_id] = None
        try:
            await self._take(entry, plan.time)
        finally:
            entry.tokens += 10_000
            ctx.report_usage(Usage(input_tokens=10_000))
        match plan.ending:
            case "error":
                raise ValueError(note)
            case "fatal":
                raise ToolFatalError
            case "grouped fatal":
                raise ExceptionGroup("From a nursery", [ValueError(), ToolFatalError()])
        entry.calls[ctx.call_id] = note
        return note

    async def consult(self, number: int, note: str) -> object:
        entry, plan = self._planned[number]
        agent = self.agent(plan.agent)
        child = self.ledger.open(plan.steps, agent.name, entry if plan.owned else None)
        self.ledger.waits.append((entry.actor, agent.name))
        try:
            with self._running(entry):
                if plan.owned:
                    return await agent.ask(child.prompt)
                child.handle = agent.send(child.prompt)
                return await child.handle.result()
        except DeadlockError as error:
            checks.real_cycle(self.ledger, entry.actor, agent.name, error.cycle)
            raise
        finally:
            self.ledger.waits.remove((entry.actor, agent.name))
            if plan.owned:
                checks.nothing_runs(self.ledger, child)

    async def _take(self, entry, time):
        with self._running(entry):
            try:
                await trio.sleep(time.seconds)
            finally:
                await _unwind(time.unwind)

    @contextmanager
    def _running(self, entry):
        checks.may_start(self.ledger, entry)
        entry.running += 1
        try:
            yield
        finally:
            entry.running -= 1


class _Tracked(Agent):
    @asynccontextmanager
    async def lifespan(self):
        self.ledger.alive.add(self.name)
        try:
            yield
        finally:
            await _unwind(self.teardown)
            self.ledger.alive.remove(self.name)


async def _unwind(seconds):
    if seconds:
        with trio.CancelScope(shield=True):
            await trio.sleep(seconds)
