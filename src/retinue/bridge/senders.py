"""Actors, agents and addresses, for another thread."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, cast, final, overload

from retinue.actors.actor import Actor
from retinue.agents.agent import Agent
from retinue.agents.base import BaseAgent
from retinue.agents.results import Result
from retinue.bridge.handles import HandleProxy, handle_later, handle_now
from retinue.bridge.proxy import Async, Blocking, Later, Mode, Proxy, at_once, waits
from retinue.durable.address import Address, KeyedOptions
from retinue.messages.parts import Message

if TYPE_CHECKING:
    from retinue.claude_code import ClaudeCode

M = TypeVar("M")
R = TypeVar("R")
T = TypeVar("T")
Real = TypeVar("Real", BaseAgent, Address)


@final
class ActorProxy(Proxy[Mode, Actor[M, R]], Generic[Mode, M, R]):
    """Stands for a plain `Actor`."""

    clear = at_once(Actor.clear)

    @property
    def name(self) -> str:
        return self._real.name

    def send(self, message: M) -> HandleProxy[Mode, R]:
        return handle_now(self._mode, self._real.send, message)

    @overload
    def ask(self: ActorProxy[Async, M, R], message: M) -> Later[R]: ...
    @overload
    def ask(self: ActorProxy[Blocking, M, R], message: M) -> R: ...
    def ask(self, message: M) -> Any:
        return self._mode._wait(partial(self._real.ask, message))


class _TurnTaker(Proxy[Mode, Real]):
    """The sends of agents and addresses. Only an address takes `key`."""

    @overload
    def send(
        self, input: object, *, output: None = None, **options: Unpack[KeyedOptions]
    ) -> HandleProxy[Mode, Result[str]]: ...
    @overload
    def send(
        self, input: object, *, output: type[T], **options: Unpack[KeyedOptions]
    ) -> HandleProxy[Mode, Result[T]]: ...
    @overload
    def send(
        self, input: object, *, output: object, **options: Unpack[KeyedOptions]
    ) -> HandleProxy[Mode, Result[Any]]: ...
    def send(self, input: object, **options: Any) -> Any:
        return handle_now(self._mode, self._real.send, input, **options)

    @overload
    def ask(
        self: Proxy[Async, Any], input: object, *, output: None = None,
        **options: Unpack[KeyedOptions],
    ) -> Later[Result[str]]: ...  # fmt: skip
    @overload
    def ask(
        self: Proxy[Async, Any], input: object, *, output: type[T], **options: Unpack[KeyedOptions]
    ) -> Later[Result[T]]: ...
    @overload
    def ask(
        self: Proxy[Async, Any], input: object, *, output: object, **options: Unpack[KeyedOptions]
    ) -> Later[Result[Any]]: ...
    @overload
    def ask(
        self: Proxy[Blocking, Any], input: object, *, output: None = None,
        **options: Unpack[KeyedOptions],
    ) -> Result[str]: ...  # fmt: skip
    @overload
    def ask(
        self: Proxy[Blocking, Any], input: object, *, output: type[T],
        **options: Unpack[KeyedOptions],
    ) -> Result[T]: ...  # fmt: skip
    @overload
    def ask(
        self: Proxy[Blocking, Any], input: object, *, output: object,
        **options: Unpack[KeyedOptions],
    ) -> Result[Any]: ...  # fmt: skip
    def ask(self: Proxy[Any, Any], input: object, **options: Any) -> Any:
        """`send` and wait. Cancelling the caller aborts the turn, and waits until it unwinds."""
        return self._mode._wait(partial(self._real.ask, input, **options))


@final
class AgentProxy(_TurnTaker[Mode, BaseAgent]):
    """Stands for an `Agent` or a `ClaudeCode`. What the real one lacks raises `AttributeError`."""

    clear = at_once(Agent.clear)
    stop = at_once(Agent.stop)
    compact = waits(Agent.compact)
    reset = waits(Agent.reset)

    @property
    def name(self) -> str:
        return self._real.name

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._now(lambda: self._real.messages)

    @property
    def session_id(self) -> str | None:
        return cast("ClaudeCode", self._real).session_id

    def steer(self, text: str, *, interrupt: bool = False) -> HandleProxy[Mode, Result[Any]]:
        return handle_now(self._mode, cast(Agent, self._real).steer, text, interrupt=interrupt)


@final
class AddressProxy(_TurnTaker[Mode, Address]):
    """Stands for an `Address`."""

    stop = waits(Address.stop)
    clear = waits(Address.clear)
    history = waits(Address.history)
    reset = waits(Address.reset)
    delete = waits(Address.delete)

    @property
    def kind(self) -> str:
        return self._real.kind

    @property
    def id(self) -> str:
        return self._real.id

    @overload
    def steer(
        self: AddressProxy[Async], text: str, *, interrupt: bool = False
    ) -> Later[HandleProxy[Async, Result[Any]]]: ...
    @overload
    def steer(
        self: AddressProxy[Blocking], text: str, *, interrupt: bool = False
    ) -> HandleProxy[Blocking, Result[Any]]: ...
    def steer(self, text: str, *, interrupt: bool = False) -> Any:
        return handle_later(self._mode, self._real.steer, text, interrupt=interrupt)
