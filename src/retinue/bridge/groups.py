"""Supervisors and their groups, for another thread."""

from __future__ import annotations

from typing import Any, TypeVar, final, overload

from retinue.actors.actor import Actor
from retinue.actors.cell import DEFAULT_CAPACITY
from retinue.actors.restart import Restart, Strategy
from retinue.agents.base import BaseAgent
from retinue.agents.budgets import Budget
from retinue.agents.results import Result
from retinue.bridge.handles import HandleProxy, handle_later
from retinue.bridge.proxy import Async, Blocking, Later, Mode, Proxy, at_once, waits
from retinue.bridge.senders import ActorProxy, AddressProxy, AgentProxy
from retinue.supervisor import Group, Supervisor

G = TypeVar("G", bound=Group)
M = TypeVar("M")
R = TypeVar("R")
T = TypeVar("T")


class _Parent(Proxy[Mode, G]):
    remove = waits(Group.remove)
    tree = at_once(Group.tree)

    @overload
    def spawn(  # type: ignore[overload-overlap]
        self, actor: BaseAgent, *, restart: Restart | None = None, capacity: int = DEFAULT_CAPACITY
    ) -> AgentProxy[Mode]: ...
    @overload
    def spawn(
        self,
        actor: Actor[M, R],
        *,
        restart: Restart | None = None,
        capacity: int = DEFAULT_CAPACITY,
    ) -> ActorProxy[Mode, M, R]: ...
    def spawn(self, actor: Actor[Any, Any], **options: Any) -> Any:
        self._now(lambda: self._real.spawn(actor, **options))
        if isinstance(actor, BaseAgent):
            return AgentProxy(self._mode, actor)
        return ActorProxy(self._mode, actor)

    def group(
        self,
        name: str,
        *,
        strategy: Strategy = "one_for_one",
        restart: Restart | None = None,
        budget: Budget | None = None,
    ) -> GroupProxy[Mode]:
        group = self._now(self._real.group, name, strategy=strategy, restart=restart, budget=budget)
        return GroupProxy(self._mode, group)


@final
class GroupProxy(_Parent[Mode, Group]):
    """Stands for a `Group`. What it makes is a proxy too."""


@final
class SupervisorProxy(_Parent[Mode, Supervisor]):
    """Stands for the `Supervisor` that a `Bridge` runs, and takes the same arguments."""

    host = at_once(Supervisor.host)
    approvals = waits(Supervisor.approvals)
    decide = waits(Supervisor.decide)

    def address(self, kind: str, id: str) -> AddressProxy[Mode]:
        return AddressProxy(self._mode, self._now(self._real.address, kind, id))

    @overload
    def handle(
        self: SupervisorProxy[Async], id: str, output: type[T]
    ) -> Later[HandleProxy[Async, Result[T]]]: ...
    @overload
    def handle(
        self: SupervisorProxy[Async], id: str, output: object = None
    ) -> Later[HandleProxy[Async, Result[Any]]]: ...
    @overload
    def handle(
        self: SupervisorProxy[Blocking], id: str, output: type[T]
    ) -> HandleProxy[Blocking, Result[T]]: ...
    @overload
    def handle(
        self: SupervisorProxy[Blocking], id: str, output: object = None
    ) -> HandleProxy[Blocking, Result[Any]]: ...
    def handle(self, id: str, output: object = None) -> Any:
        return handle_later(self._mode, self._real.handle, id, output)
