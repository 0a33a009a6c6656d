"""What a workflow's function can know and do."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Never,
    TypeAlias,
    TypeVar,
    TypeVarTuple,
    Unpack,
    final,
    overload,
)

from retinue.actors import user_code
from retinue.actors.loops import either_loop_or_cancel
from retinue.actors.portal import StandIn, real
from retinue.agents.agent import Agent
from retinue.agents.base import BaseAgent, takes_none
from retinue.agents.delegation import Addressee
from retinue.agents.sends import Result, SendOptions, make_send
from retinue.checks import check_amount, check_count, check_type, invalid, is_type, shown
from retinue.messages.actions import ActionKind
from retinue.tools.context import Deps
from retinue.tools.schema import exact_decoder
from retinue.workflows import calls, maps, waits
from retinue.workflows.run import Branch, Run
from retinue.workflows.signals import check_name
from retinue.workflows.values import input_parameter, usable_annotation

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")

Target: TypeAlias = BaseAgent | Addressee | StandIn[BaseAgent | Addressee]


class AskOptions(SendOptions, total=False):
    key: str | None


@final
class Flow(Generic[Deps]):
    """The first argument of a workflow's function. Each call on it is an action, found by name.

    `deps` and `context` are as for a tool. `id` is the same after a resume or a retry, and with an
    action's name it makes an idempotency key. Write `Flow[Pool]` to give `deps` a type.
    """

    __slots__ = ("_branch", "_prefix", "_run", "context", "deps", "id")

    def __init__(self, run: Run, branch: Branch, prefix: str) -> None:
        self._run, self._branch, self._prefix = run, branch, prefix
        self.deps: Deps = run.turn.context.deps
        self.context: dict[str, Any] = run.turn.context.context
        self.id: str = f"{run.actions.id}/{prefix}".removesuffix("/")

    @overload
    async def run(
        self, name: str, function: Callable[[*Ts], Awaitable[T]], /, *args: *Ts,
        idempotent: bool = False, retries: int = 0, timeout: float | None = None,
    ) -> T: ...  # fmt: skip
    @overload
    async def run(
        self, name: str, function: Callable[[*Ts], T], /, *args: *Ts,
        idempotent: bool = False, retries: int = 0, timeout: float | None = None,
    ) -> T: ...  # fmt: skip
    @either_loop_or_cancel  # type: ignore[misc]
    async def run(
        self, name: str, function: Callable[..., Any], /, *args: Any,
        idempotent: bool = False, retries: int = 0, timeout: float | None = None,
        **unknown: Never,
    ) -> Any:  # fmt: skip
        """Call a sync or async function, at most once unless it is `idempotent`.

        The result is stored, and read as the function's return annotation. An exception comes out
        as `ActionError`, once any `retries` are used. `timeout` bounds each attempt, in seconds.
        Any other keyword is refused, so give the function its own with `functools.partial`.
        """
        name = self._full(name)
        _check_function(name, function)
        if unknown:
            raise invalid(
                f"The action {name!r} has no option {min(unknown)!r}. Its options are idempotent, "
                "retries and timeout. To give its function a keyword, use "
                f"functools.partial(function, {min(unknown)}=...)."
            )
        check_type("idempotent", idempotent, bool)
        check_count("retries", retries, 0)
        if retries and not idempotent:
            raise invalid(
                f"The action {name!r} has retries, which call it again. If that does no harm, add "
                "idempotent=True."
            )
        if timeout is not None:
            check_amount("timeout", timeout, zero=False)
        given = calls.Call(name, function, args, idempotent, retries, timeout)
        return await self._act(name, "run", calls.call, given)

    @overload
    async def ask(
        self, name: str, target: Agent, input: object, *, output: None = None,
        **options: Unpack[AskOptions],
    ) -> Result[str]: ...  # fmt: skip
    @overload
    async def ask(
        self, name: str, target: Target, input: object, *, output: type[T],
        **options: Unpack[AskOptions],
    ) -> Result[T]: ...  # fmt: skip
    @overload
    async def ask(
        self, name: str, target: Target, input: object, *, output: object = None,
        **options: Unpack[AskOptions],
    ) -> Result[Any]: ...  # fmt: skip
    @either_loop_or_cancel
    async def ask(
        self, name: str, target: Target, input: object, *, output: object = None,
        key: str | None = None, **options: Any,
    ) -> Any:  # fmt: skip
        """One turn of a fresh copy of an agent or workflow, or a send to an address.

        The options are those of its own `ask`. A resume rejoins the turn.
        """
        name, asked = self._full(name), real(target)
        if not isinstance(asked, BaseAgent | Addressee):
            raise invalid(
                f"The action {name!r} can ask an agent, a workflow or an address, not "
                f"{shown(asked)}. For anything else use flow.run()."
            )
        if key is not None and isinstance(asked, BaseAgent):
            raise invalid(f"The action {name!r} has a key, which only a send to an address takes.")
        send = make_send(input, output, takes_none(asked), **options)
        return await self._act(name, "ask", calls.ask, name, asked, send, key)

    @overload
    async def wait(
        self, name: str, type: type[T], *, signal: str | None = None, timeout: float | None = None
    ) -> T: ...
    @overload
    async def wait(
        self, name: str, type: "TypeForm[T]", *, signal: str | None = None,
        timeout: float | None = None,
    ) -> T: ...  # fmt: skip
    @overload
    async def wait(
        self, name: str, type: object = Any, *, signal: str | None = None,
        timeout: float | None = None,
    ) -> Any: ...  # fmt: skip
    @either_loop_or_cancel
    async def wait(
        self, name: str, type: object = Any, *, signal: str | None = None,
        timeout: float | None = None,
    ) -> Any:  # fmt: skip
        """The value of the next signal called `signal`, or else `name`.

        One that is not of this `type` is skipped. After `timeout` seconds it raises `TimeoutError`.
        """
        full, signal = self._full(name), name if signal is None else signal
        check_name("a signal", signal)
        if timeout is not None:
            check_amount("timeout", timeout)
        try:
            if not is_type(type):
                raise TypeError(f"{shown(type)} is no type")
            exact_decoder(type)
        except (TypeError, NameError) as error:
            raise invalid(f"The action {full!r} cannot read a signal as that: {error}.") from None
        return await self._act(full, "wait", waits.wait, full, type, signal, timeout)

    @either_loop_or_cancel
    async def sleep(self, name: str, seconds: float) -> None:
        """Wait on a timer that outlives the process. A time that has passed counts as none."""
        name = self._full(name)
        if isinstance(seconds, int | float) and seconds < 0:
            seconds = 0
        check_amount("seconds", seconds)
        await self._act(name, "sleep", waits.wait, name, Any, None, seconds)

    @either_loop_or_cancel
    async def map(
        self, name: str, function: Callable[["Flow[Deps]", T], Awaitable[R]], items: Iterable[T],
        *, concurrency: int = 8,
    ) -> list[R]:  # fmt: skip
        """The result of `function(flow, item)` for each item, in order. The items are stored.

        Each call gets a flow whose actions are named `name/index/...`. The first exception cancels
        the others, and is raised as itself.
        """
        name = self._full(name)
        _check_function(name, function)
        check_count("concurrency", concurrency)
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise invalid(f"The items of the map {name!r} must be a list, not {shown(items)}.")

        def do(branch: Branch, index: int, item: T) -> Awaitable[R]:
            flow: Flow[Deps] = Flow(self._run, branch, f"{name}/{index}/")
            return user_code.call(function, flow, item)

        kind = _item_type(name, function)
        return await self._act(name, "map", maps.map_items, name, do, items, kind, concurrency)

    def _act(
        self, name: str, kind: ActionKind, work: Callable[..., Awaitable[T]], *arguments: object
    ) -> Awaitable[T]:
        given = partial(work, self._run, self._branch, *arguments)
        return self._run.act(self._prefix, name, kind, given)

    def _full(self, name: str) -> str:
        check_name("an action", name)
        return self._prefix + name

    def __repr__(self) -> str:
        return f"<Flow {self.id}>"


def _check_function(name: str, function: object) -> None:
    if inspect.iscoroutine(function):
        function.close()
        raise invalid(
            f"The action {name!r} was given the result of a call. Give the function, and then its "
            f"arguments: flow.run({name!r}, {function.__name__}, ...)."
        )
    if not callable(function):
        raise invalid(f"The action {name!r} needs a function, not {shown(function)}.")


def _item_type(name: str, function: Callable[..., Any]) -> Any:
    try:
        parameter = input_parameter(function)
    except TypeError:
        parameter = None
    if parameter is None:
        raise invalid(f"The function of the map {name!r} must take a flow and an item.")
    return usable_annotation(function, parameter)
