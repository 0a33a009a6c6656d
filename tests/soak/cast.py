"""The agents and tools that act out the plans, and write in the ledger."""

import os
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from retinue import (
    MCP,
    Agent,
    DeadlockError,
    Hooks,
    ToolContext,
    ToolFatalError,
    ToolRegistry,
    Usage,
    parallelize,
    peer,
    subagent,
    tool,
)
from retinue.teams.builtin_tools import Workspace
from retinue.testing import call
from tests.guarantees import checks
from tests.guarantees import program as p
from tests.soak import plans
from tests.soak.ledger import Crew
from tests.soak.model import SoakModel

_MCP_SERVER = Path(__file__).parents[1] / "tools" / "mcp" / "stub.py"
_APPROVERS = (Hooks(approve=lambda request: True), Hooks(approve="defer"))


class Cast:
    """`follow` is given each send that a tool makes, since that outlives the tool's turn."""

    def __init__(self, ledger, provider, folder, follow):
        self._ledger = ledger
        self._folder = folder
        self._follow = follow
        self._model = SoakModel(ledger, self._call, provider)
        work, shared = tool(self.work), self._server()
        self._tools = [
            *(work, parallelize(work, max_concurrency=2), self.blocking, self.consult),
            Workspace(folder).run_command,
            subagent(self.agent("clerk", tools=[shared]), description="Use the shared server."),
            subagent(self._loner, name="loner", description="Use a server of your own."),
        ]
        self.registry = ToolRegistry(self._tools)  # of a crew that has no peers or helpers

    def agent(self, name, *, tracked=True, **options):
        """One that is `tracked` has a lifespan, and so a task even while it is idle."""
        options.setdefault("hooks", _APPROVERS[self._ledger.serial() % 2])
        agent = (_Tracked if tracked else Agent)(self._model, name=name, system=_name, **options)
        agent.alive = self._ledger.alive
        return agent

    def crew(self, name, size):
        """Long-lived agents that are each other's peers, and the tools that they share."""
        crew, registry = Crew(), ToolRegistry(self._tools)
        for n in range(size):
            compactor = _Compactor(self._ledger, f"{name}_{n}") if n % 2 else None
            agent = self.agent(f"{name}_{n}", tracked=n < 2, registry=registry, compactor=compactor)
            crew.agents.append(agent)
            registry.add(peer(agent, description="Ask."))
        for name, tracked in (("helper", False), ("aide", True)):
            template = self.agent(name, tracked=tracked, registry=registry, hooks=Hooks())
            registry.add(subagent(template, description="Help."))
        return crew, registry

    def commands_ended(self, entry):
        while entry.pid_files:
            path = entry.pid_files.pop()
            with suppress(FileNotFoundError, ValueError, ProcessLookupError):
                pid = path.read_text()
                path.unlink()
                self._ledger.counts["command"] += 1
                os.kill(int(pid), 0)
                self._ledger.expect(False, f"G2: a command outlived {entry.prompt}")

    def _server(self):
        command = [sys.executable, "-S", "-E", _MCP_SERVER]
        return MCP(command=command, cwd=self._folder, timeout=0.5)

    def _loner(self):
        return self.agent("loner", tools=[self._server()])

    def _call(self, entry, plan):
        """What the model writes, to have `plan` carried out."""
        match plan:
            case p.Batch(items):
                items = [self._call(entry, item).arguments for item in items]
                return call("work_batch", items=items)
            case p.Delegate(steps):
                return self._delegate(entry, ("helper", "aide")[len(steps) % 2], steps)
            case p.Peer(number, steps):
                name = entry.crew.agent(number).name
                return self._delegate(entry, name, steps, actor=name)
            case plans.Errand(name, own):
                steps = [p.Step((plans.ServerCall(name),))]
                return self._delegate(entry, "loner" if own else "clerk", steps)
            case plans.ServerCall(name):
                return call(name, result={"content": [{"type": "text", "text": entry.secret}]})
            case plans.Command(endless):
                name = f"{self._ledger.serial()}.pid"
                entry.pid_files.append(self._folder / name)
                command = f"echo $$ > {name}; exec sleep {5 if endless else 0.01}"
                return call("run_command", command=command, timeout=0.3)
        entry.planned.append(plan)
        name = {p.Work: "work", plans.Blocking: "blocking", p.Consult: "consult"}[type(plan)]
        return call(name, turn=entry.prompt, index=len(entry.planned) - 1, note=entry.secret)

    def _delegate(self, entry, tool_name, steps, actor=None):
        child = self._ledger.open(steps, entry.crew, actor, entry)
        child.is_delegated = True
        return call(tool_name, task=child.prompt)

    def _planned(self, turn, index):
        entry = self._ledger.entries[turn]
        return entry, entry.planned[index]

    # The tools.

    async def work(self, ctx: ToolContext, turn: str, index: int, note: str) -> str:
        entry, plan = self._planned(turn, index)
        checks.spend(self._ledger, entry, "tool_calls")
        entry.calls[ctx.call_id] = None
        try:
            await self._ledger.take(entry, plan.time)
        finally:
            entry.add_tokens(100_000)
            ctx.report_usage(Usage(input_tokens=100_000))
        match plan.ending:
            case "error":
                raise ValueError(note)
            case "fatal":
                raise ToolFatalError
            case "grouped fatal":
                raise ExceptionGroup("From a nursery", [ValueError(), ToolFatalError()])
        entry.calls[ctx.call_id] = f"Call {index} of {note}"
        return entry.calls[ctx.call_id]

    def blocking(self, ctx: ToolContext, turn: str, index: int, note: str) -> str:
        entry, plan = self._planned(turn, index)
        with self._ledger.running(entry):
            time.sleep(plan.seconds)
            entry.calls[ctx.call_id] = f"Call {index} of {note}"
            return entry.calls[ctx.call_id]

    async def consult(self, turn: str, index: int, note: str) -> object:
        ledger, (entry, plan) = self._ledger, self._planned(turn, index)
        agent = entry.crew.agent(plan.agent)
        child = ledger.open(plan.steps, entry.crew, agent.name, entry if plan.owned else None)
        ledger.waits.append((entry.actor, agent.name))
        try:
            with ledger.running(entry):
                if plan.owned:
                    return await agent.ask(child.prompt)
                child.handle = agent.send(child.prompt)
                self._follow(child)
                return await child.handle.result()
        except DeadlockError as error:
            ledger.counts["deadlock"] += 1
            entry.crew.cycle = error.cycle
            checks.real_cycle(ledger, entry.actor, agent.name, error.cycle, ledger.restart_waits())
            raise
        finally:
            ledger.waits.remove((entry.actor, agent.name))
            if plan.owned:
                checks.nothing_runs(ledger, child)
            elif child.handle is None:
                ledger.close(child)


def _name(ctx):
    return ctx.path[-1]


class _Tracked(Agent):
    @asynccontextmanager
    async def lifespan(self):
        self.alive.add(self.name)
        try:
            yield
        finally:
            self.alive.remove(self.name)


class _Compactor:
    """Drops all that came before the last task."""

    threshold_tokens = 500

    def __init__(self, ledger, actor):
        self._ledger, self._actor = ledger, actor

    async def __call__(self, messages):
        checks.history(self._ledger, self._actor, messages)
        await trio.lowlevel.checkpoint()
        tasks = [n for n, message in enumerate(messages) if message.text.startswith("task")]
        return messages[max(tasks, default=0) :]
