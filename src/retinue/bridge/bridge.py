"""`Bridge`, which keeps a supervisor open on a background thread for as long as its block runs.

The supervisor's whole `async with` is one call in the trio thread. Entering the block waits until
the supervisor is open. Leaving it lets that call end, or cancels it after an error, and waits.
"""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Concatenate, ParamSpec, final

import trio

from retinue.actors.crossings import Body, Call
from retinue.actors.portal import wrong_loop
from retinue.bridge.proxies import Async, Blocking, SupervisorProxy
from retinue.bridge.thread import TrioThread
from retinue.checks import invalid
from retinue.supervisor import Supervisor

P = ParamSpec("P")


def _with_options_of(
    kind: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Tells a type checker that a method takes the arguments of `kind`."""
    return lambda method: method


@final
class Bridge:
    """Runs a `Supervisor`, whose options it takes, on one background thread.

    `async with` gives a proxy for asyncio, and `with` one whose calls block. Leaving either is
    like leaving the supervisor.
    """

    @_with_options_of(Supervisor)
    def __init__(self, **options: Any) -> None:
        self._supervisor = Supervisor(**options)
        self._leaving = trio.Event()
        self._scope = trio.CancelScope()
        self._body: Body | None = None

    async def __aenter__(self) -> SupervisorProxy[Async]:
        if (loop := asyncio._get_running_loop()) is None:
            raise wrong_loop("`async with Bridge()` is for asyncio. Under trio, use a Supervisor.")
        opening = self._open(loop)
        try:
            await opening.wait()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        self._body = Body(self._supervising.outcome)  # If that fails, `__aexit__` raises why.
        return SupervisorProxy(Async(self._thread), self._supervisor)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._body is not None:
            self._body.leave()
        if not self._thread.is_lost:
            with self._closing(error):
                await self._supervising.wait()

    def __enter__(self) -> SupervisorProxy[Blocking]:
        opening = self._open(None)
        try:
            opening.block()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return SupervisorProxy(Blocking(self._thread), self._supervisor)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._thread.is_lost:
            with self._closing(error):
                self._supervising.block()

    def _open(self, loop: asyncio.AbstractEventLoop | None) -> Call[None]:
        """Start the thread and the supervisor. The call that it returns ends once that is open."""
        if hasattr(self, "_thread"):
            raise invalid("A Bridge can be opened only once. Make a new one.")
        self._thread = TrioThread(loop)
        opening: Call[None] = Call(self._thread.call_soon)
        opening.scope = self._scope  # To cancel the opening is to cancel the supervisor.
        self._supervising = self._thread.start(partial(self._supervise, opening.outcome))
        return opening

    async def _supervise(self, opened: Future[None]) -> None:
        try:
            with self._scope:
                async with self._supervisor:
                    opened.set_result(None)
                    await self._leaving.wait()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)
        if not opened.done():
            opened.set_result(None)  # The waiter cancelled the opening, and needs no error.

    @contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[None]:
        """Let the supervisor drain or, after an error, abort all its work."""
        try:
            self._thread.call_soon(self._leaving.set if error is None else self._scope.cancel)
            yield
        finally:
            self._thread.stop(wait=self._supervising.outcome.done())
