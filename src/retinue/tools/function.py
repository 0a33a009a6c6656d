"""Python functions as tools."""

import functools
import inspect
import math
from collections.abc import Awaitable, Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

import trio

from retinue.errors import check_amount, check_type, invalid
from retinue.tools.context import ToolContext
from retinue.tools.signature import signature_of, unwrapped
from retinue.tools.threads import run_in_thread
from retinue.tools.tool import CallFailed, Tool, misfit

P = ParamSpec("P")
R = TypeVar("R")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float | None
    idempotent: bool


class FunctionTool(Tool, Generic[P, R]):
    """A function with its schema and options. Calling it calls the function."""

    _options: ToolOptions = {}  # noqa: RUF012 (what `tool` was given, so that it can be stacked)

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
        idempotent: bool = False,
    ) -> None:
        if not callable(function) or isinstance(function, type):
            raise invalid(f"A tool is a function, not {function!r}.")
        if timeout is not None:
            check_amount("timeout", timeout, zero=False)
        check_type("idempotent", idempotent, bool)
        if name is None:
            name = getattr(unwrapped(function), "__name__", type(function).__name__)
        self._signature = signature = signature_of(function, name)
        super().__init__(name, description or signature.description, signature.parameters)
        self._function: Callable[..., Any] = function
        self._timeout = timeout
        self.idempotent = idempotent

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)  # type: ignore[no-any-return]

    async def _invoke(self, arguments: dict[str, Any], context: ToolContext) -> object:
        try:
            keywords = self._signature.bind(arguments, context)
        except ValueError as error:
            raise misfit(error) from None
        if not self._signature.is_async:
            call = functools.partial(self._function, **keywords)
            value = await run_in_thread(call, self._timeout or math.inf)
            # A lambda or a wrapper may hide an async function.
            return await self._in_time(value) if inspect.iscoroutine(value) else value
        work = self._function(**keywords)
        return await (work if self._timeout is None else self._in_time(work))

    async def _in_time(self, work: Awaitable[object]) -> object:
        with trio.move_on_after(self._timeout or math.inf):
            return await work
        raise CallFailed(f"The call timed out after {self._timeout:g} seconds, and was cancelled.")


class _MethodTool:
    """`@tool` in a class body. There is no tool until there is an instance."""

    def __init__(self, method: Callable[..., Any], options: ToolOptions) -> None:
        self._method = method
        self._options = options

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._method
        return tool(MethodType(self._method, instance), **self._options)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> Callable[P, R]: ...


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Callable[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Give a function options as a tool. It stays callable.

    `name` and `description` replace the function's own. After `timeout` seconds the model gets an
    error result. `idempotent` says that running a call twice does no harm.
    """
    if function is None:
        return functools.partial(tool, **options)
    if isinstance(function, FunctionTool):
        function, options = function._function, function._options | options
    if inspect.isfunction(function) and function.__code__.co_varnames[:1] == ("self",):
        return _MethodTool(function, options)
    made = FunctionTool(function, **options)
    made._options = options
    return functools.update_wrapper(made, function, updated=())
