"""The public face of the supervision tree."""

import os
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from types import TracebackType
from typing import Any, Self, TypeVar, cast, overload

from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint,
    checkpoint_if_cancelled,
    enable_ki_protection,
)

from retinue.actors.actor import Actor, cell_of
from retinue.actors.handle import Handle
from retinue.actors.loops import EitherLoop, either_loop, either_loop_unowned
from retinue.actors.mailbox import DEFAULT_CAPACITY
from retinue.actors.portal import StandIn, real
from retinue.actors.supervision import Branch, Restart, Strategy, Tree, TreeNode
from retinue.actors.tasks import start_task
from retinue.agents.approvals import decided
from retinue.agents.budgets import Books, Budget, Period, checked_budget, group_meters
from retinue.agents.later import resolved
from retinue.agents.output import output_for
from retinue.agents.overrides import adopt_override
from retinue.agents.requests import Requests
from retinue.agents.sends import Result
from retinue.checks import check_amount, check_type, invalid
from retinue.durable.address import Address
from retinue.durable.answering import Answering, checked_filter
from retinue.durable.budgets import StoredLedger, read_spending
from retinue.durable.hosting import Hosting
from retinue.durable.listing import ConversationInfo, Conversations, first_page
from retinue.durable.names import unescaped
from retinue.durable.residents import Factory
from retinue.messages.events import Event
from retinue.messages.tools import ApprovalRequest, Decision, WaitingCall
from retinue.messages.usage import Usage
from retinue.stores.ops import Condition
from retinue.stores.store import RETENTION, Link

A = TypeVar("A", bound=Actor[Any, Any])
T = TypeVar("T")

_DEFAULT_RESTART = Restart()


class Group:
    """A part of a supervision tree, with its own strategy. `Supervisor.group` makes one."""

    def __init__(self, branch: Branch) -> None:
        self._branch = branch

    def spawn(
        self, actor: A, *, restart: Restart | None = None, capacity: int = DEFAULT_CAPACITY
    ) -> A:
        """Start an actor and return it, ready for `send`. `capacity` bounds its mailbox."""
        check_type("What spawn() starts", actor, Actor)
        self._branch.spawn(actor, restart, capacity)
        return actor

    def group(
        self,
        name: str,
        *,
        strategy: Strategy = "one_for_one",
        restart: Restart | None = None,
        budget: Budget | None = None,
    ) -> "Group":
        """Add a child supervisor. Its children follow `restart`, by default the same as here."""
        meters = group_meters(checked_budget(budget), self._branch.root)
        branch = self._branch.group(name, strategy, restart)
        branch.tallies += meters
        return Group(branch)

    @either_loop
    async def remove(
        self, actor: "Actor[Any, Any] | Group | StandIn[Actor[Any, Any] | Group]"
    ) -> None:
        """Abort the handles of an actor or group, stop it and forget it."""
        self._branch.root.check_thread()
        await checkpoint_if_cancelled()
        actor = cast("Actor[Any, Any] | Group", real(actor))
        if not isinstance(actor, Group):
            check_type("What remove() stops", actor, Actor)
        root = self._branch.root
        child = actor._branch if isinstance(actor, Group) else cell_of(actor)
        if child is None or not isinstance(child.parent, Branch) or child.root is not root:
            raise invalid(f"{actor!r} was not spawned by this supervisor, so it cannot remove it.")
        await child.parent.remove(child)
        await cancel_shielded_checkpoint()

    def tree(self) -> TreeNode:
        """The state of everything below, at this moment."""
        return self._branch.node()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._branch.name!r}>"


class Supervisor(Group):
    """Runs actors for the length of an `async with`, and restarts those that crash.

    It works under asyncio and trio, and your code runs on the loop that opened it. Once it has
    closed, it can be opened again, and starts afresh.

    Leaving normally waits until every mailbox is idle, or for `drain_timeout` seconds. Leaving by
    an exception or a cancel aborts every handle. `on_event` sees each event in the tree.
    `budget` bounds all the work beneath, for the length of the block.

    `store` is the URL of a PostgreSQL database, a SQLite file or a Valkey server, which makes
    hosted agents durable. It keeps settled handles for `retention` seconds. With `forget_after`,
    this process deletes each conversation in it that has had no work for so many seconds.
    """

    def __init__(
        self,
        *,
        strategy: Strategy = "one_for_one",
        restart: Restart = _DEFAULT_RESTART,
        on_event: Callable[[Event], object] | None = None,
        drain_timeout: float | None = None,
        budget: Budget | None = None,
        store: str | None = None,
        retention: float = RETENTION,
        forget_after: float | None = None,
    ) -> None:
        check_amount("retention", retention, zero=False)
        if forget_after is not None:
            check_amount("forget_after", forget_after, zero=False)
        self._new_tree = partial(Tree, restart, strategy, on_event, drain_timeout)
        self._budget = checked_budget(budget)
        self._store = store
        self._retention = retention
        self._forget_after = forget_after
        self._stack = AsyncExitStack()
        self._start_afresh()

    def host(
        self,
        kind: str,
        factory: Factory,
        *,
        max_running: int = 1000,
        description: str | None = None,
    ) -> None:
        """Run the agents of `kind` in this process. `factory` makes one from its id.

        At most `max_running` of their turns are at work here at once. `description` tells the
        clients of an MCP server what the kind is for.
        """
        self._open_hosting().host(kind, factory, max_running, description)

    def address(self, kind: str, id: str) -> Address:
        """The hosted agent with this kind and id, in whichever process runs it."""
        return Address(self._open_hosting(), kind, id)

    def conversations(
        self, kind: str | None = None, *, state: Condition | None = None, prefix: str | None = None
    ) -> AsyncIterator[ConversationInfo]:
        """Every stored conversation, the latest change first. `prefix` is how its id begins."""
        return Conversations(self._open_hosting().link, first_page(kind, state, prefix))

    @overload
    async def handle(self, id: str, output: type[T]) -> Handle[Result[T]]: ...
    @overload
    async def handle(self, id: str, output: object = None) -> Handle[Result[Any]]: ...
    @either_loop_unowned
    async def handle(self, id: str, output: object = None) -> Handle[Result[Any]]:
        """Find a send to an address again. `output` is the type to read its response as."""
        return Handle(await self._open_hosting().find(id, output_for(output)))

    @overload
    async def retry(self, handle_id: str, output: type[T]) -> Handle[Result[T]]: ...
    @overload
    async def retry(self, handle_id: str, output: object = None) -> Handle[Result[Any]]: ...
    @either_loop_unowned
    async def retry(self, handle_id: str, output: object = None) -> Handle[Result[Any]]:
        """A new handle that goes on from a failed send to an address. No finished call runs again.

        It raises `CONFLICT` if that send did not fail, or its conversation has moved on.
        """
        return Handle(await self._open_hosting().retry(handle_id, output_for(output)))

    @either_loop_unowned
    async def approvals(
        self,
        kind: str | None = None,
        id: str | None = None,
        *,
        tool: str | None = None,
        limit: int | None = None,
        after: ApprovalRequest | None = None,
    ) -> list[ApprovalRequest]:
        """The deferred requests that wait for a decision, oldest first.

        `kind` and `id` are those of the conversation that waits. A page has up to `limit` of them,
        and the next begins `after` its last.
        """
        wanted = checked_filter(ApprovalRequest, kind, id, tool, limit, after)
        return await (await self._answering()).approvals(wanted)

    @either_loop_unowned
    async def decide(self, id: str, decision: Decision, *, by: str | None = None) -> bool:
        """Answer a request with `True`, `False`, `Deny(reason)` or `Allow(arguments)`.

        `by` says who decided. It returns `False` if the request is not waiting.
        """
        check_type("A request's id", id, str)
        answer = decided(decision, by)
        return await (await self._answering()).decide(id, answer)

    @either_loop_unowned
    async def waiting(
        self,
        kind: str | None = None,
        id: str | None = None,
        *,
        tool: str | None = None,
        limit: int | None = None,
        after: WaitingCall | None = None,
    ) -> list[WaitingCall]:
        """The calls that wait for a result, oldest first. The options are those of `approvals`."""
        wanted = checked_filter(WaitingCall, kind, id, tool, limit, after)
        return await (await self._answering()).waiting(wanted)

    @either_loop_unowned
    async def resolve(
        self, call_id: str, value: object = None, *, error: str | Exception | None = None
    ) -> bool:
        """Give a call whose tool returns `Later` its result, or an `error`. The first one wins.

        One that comes while the tool still runs is kept. It returns `False` if the call is unknown
        or over, and raises `INVALID_RESULT` if the call cannot take this result.
        """
        check_type("A call's id", call_id, str)
        answer = resolved(value, error)
        return await (await self._answering()).resolve(call_id, answer)

    async def _answering(self) -> Answering:
        self._root.check_thread()
        await checkpoint()
        return answering_of(self)

    @either_loop_unowned
    async def spent(self, name: str, *, period: Period | None = None) -> Usage:
        """What all processes have spent in this period, under the budgets with this name.

        `period` is by default that of the last of them to be used.
        """
        return (await read_spending(self._open_hosting().link, name, period)).usage

    def _start_afresh(self) -> None:
        self._root, self._made_in = self._new_tree(), os.getpid()
        ledger = StoredLedger(self._store, partial(Supervisor._link, weakref.proxy(self)))
        self._root.service(Books).ledger = ledger
        self._root.top.tallies = group_meters(self._budget, self._root)
        super().__init__(self._root.top)
        self._hosting = None if self._store is None else self._new_hosting(self._store)

    def _new_hosting(self, store: str | None) -> Hosting:
        hosting = Hosting(self._root, store, self._retention, self._forget_after)
        self._root.finish = hosting.finish
        return hosting

    def _open_hosting(self) -> Hosting:
        self._root.check_open()
        return self._started_hosting()

    def _link(self) -> Link:
        """For named budgets, which work may first need while the supervisor is closing."""
        return self._started_hosting().link

    @enable_ki_protection
    def _started_hosting(self) -> Hosting:
        if self._hosting is None:
            self._hosting = self._new_hosting(None)
            self._root.start_shared(self._hosting.serve)
        return self._hosting

    @enable_ki_protection
    async def __aenter__(self) -> Self:
        # Workers that fork from one application must not share a name in the store.
        if self._root.has_ended or self._made_in != os.getpid():
            self._start_afresh()
        await self._stack.enter_async_context(EitherLoop(self._life()))
        return self

    @enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._stack.__aexit__(kind, error, traceback)

    @asynccontextmanager
    @enable_ki_protection
    async def _life(self) -> AsyncIterator[None]:
        """Stored turns are handed on first. Then the root drains and stops all that is left."""
        root = self._root
        async with root.running():
            adopt_override(root)
            async with self._hosting.connected() if self._hosting else nullcontext():
                yield
            if self._hosting is not None:
                self._hosting.tracker.owe_those_due()
            start_task(root.nursery, root.service(Requests).abort_stalled, root)


def root_of(supervisor: Supervisor) -> Tree:
    return supervisor._root


def hosting_of(supervisor: Supervisor) -> Hosting:
    """An open supervisor's way to its store. One in memory is made if it has none."""
    return supervisor._open_hosting()


def answering_of(supervisor: Supervisor) -> Answering:
    may_have_stored = supervisor._store is not None or hosted_kinds(supervisor)
    link = supervisor._open_hosting().link if may_have_stored else None
    return Answering(supervisor._root, link)


def hosting_if_any(supervisor: Supervisor) -> Hosting | None:
    return supervisor._hosting


def hosted_kinds(supervisor: Supervisor) -> list[str]:
    hosting = supervisor._hosting
    return [unescaped(kind) for kind in hosting.worker.kinds] if hosting else []
