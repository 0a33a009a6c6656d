"""What tools, hooks and system prompts can know and do."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.actor import Actor, new_cell, prepare
from retinue.actors.mailbox import Caller, Cell, Job
from retinue.checks import check_amount, check_count, check_type
from retinue.errors import NotRunningError
from retinue.messages.events import ToolProgress
from retinue.messages.usage import Usage

A = TypeVar("A", bound=Actor[Any, Any])
T = TypeVar("T")

if TYPE_CHECKING:  # Only type checkers need the default, and they bundle typing_extensions.
    import typing_extensions

    Deps = typing_extensions.TypeVar("Deps", default=Any)
else:
    Deps = TypeVar("Deps")


class RunningCall(Caller):
    """One tool call while it runs. It owns the children that its tool spawns."""

    __slots__ = ("children", "is_open")

    call_id: str

    def __init__(self, job: Job, call_id: str) -> None:
        Caller.__init__(self, job, call_id)
        self.children: list[Cell] = []
        self.is_open = True

    def spawn(self, actor: Actor[Any, Any]) -> None:
        parent = self.job.cell
        prepare(actor, parent.root)
        child = new_cell(actor, parent.root, owner=self)
        parent.children[child] = None
        self.children.append(child)
        child.start()

    async def end_children(self) -> None:
        """Stop the children, once the call has ended, and wait until they have gone (G2)."""
        for child in self.children:
            child.close("the tool call that spawned it ended")
        for child in reversed(self.children):
            if not child.gone:
                with trio.CancelScope(shield=True):
                    await child.leave()
            del self.job.cell.children[child]
        self.children.clear()  # Each child has this call as its owner, which would be a cycle.


class TurnContext(Generic[Deps]):
    """The running turn. `deps` is the agent's live object; `context` is data about this send.

    Write `TurnContext[Pool]` to give `deps` a type.
    """

    __slots__ = ("_job", "context", "deps")

    def __init__(self, job: Job, deps: Deps, context: dict[str, Any]) -> None:
        self._job = job
        self.deps: Deps = deps
        self.context = context

    @property
    def path(self) -> tuple[str, ...]:
        """The actors' names, from the top down to this agent."""
        return self._job.path

    @property
    def usage(self) -> Usage:
        """What the turn and its children have spent so far."""
        return self._job.usage


class ToolContext(TurnContext[Deps]):
    """The running tool call. Annotate a parameter with this type, and the model never sees it.

    Write `ToolContext[Pool]` to give `deps` a type. Its methods also work from a sync tool's
    thread.
    """

    __slots__ = ("_call", "call_id")

    def __init__(self, turn: TurnContext[Deps], call: RunningCall) -> None:
        self._job, self.deps, self.context = turn._job, turn.deps, turn.context
        self.call_id = call.call_id
        self._call = call

    def emit(self, progress: object) -> None:
        """Send a `ToolProgress` event. The model does not see it."""
        job = self._job
        self._while_open(job.emit, ToolProgress(job.path, job.call_id, self.call_id, progress))

    def report_usage(self, usage: Usage) -> None:
        """Count what this tool spent by its own means. An `ask` is counted without this."""
        check_usage(usage)
        self._while_open(lambda spent: self._job.work.spend(spent), usage)

    def spawn(self, actor: A) -> A:
        """Start a child that lives until this call ends. It is not restarted."""
        check_type("What spawn() starts", actor, Actor)
        if not self._while_open(self._call.spawn, actor):
            raise NotRunningError("This tool call has ended, so it cannot spawn.")
        return actor

    @enable_ki_protection
    def _while_open(self, act: Callable[[T], None], subject: T) -> bool:
        """Call `act` on the supervisor's thread, and say whether the call was still running.

        A thread that a timeout abandoned can outlive its call, and must change nothing then.
        """
        if self._call.is_open and not (root := self._job.cell.root).is_in_thread:
            return trio.from_thread.run_sync(self._while_open, act, subject, trio_token=root.token)
        if self._call.is_open:
            act(subject)
        return self._call.is_open


def job_of(context: TurnContext) -> Job:
    return context._job


def call_of(context: ToolContext) -> RunningCall:
    return context._call


def check_usage(usage: Usage) -> None:
    """Refuse a bad count, which would spoil every total above it (G5)."""
    check_type("usage", usage, Usage)
    for name in usage.__struct_fields__:
        if name.endswith(("_tokens", "requests")):
            check_count(name, getattr(usage, name), least=0)
    if usage.usd is not None:
        check_amount("usd", usage.usd)
