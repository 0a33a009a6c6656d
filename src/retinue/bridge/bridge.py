"""A supervisor's life on the bridge's thread."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, Concatenate, ParamSpec, final

import trio

from retinue.actors.elsewhere import wrong_loop
from retinue.bridge.proxies import Async, Blocking, SupervisorProxy
from retinue.bridge.thread import Call, TrioThread
from retinue.checks import invalid
from retinue.supervisor import Supervisor

P = ParamSpec("P")


def _with_options_of(
    kind: Callable[P, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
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
        self._body_scope = trio.CancelScope()
        self._body: asyncio.Task[Any] | None = None
        self._has_cancelled_body = False

    async def __aenter__(self) -> SupervisorProxy[Async]:
        if (loop := asyncio._get_running_loop()) is None:
            raise wrong_loop("`async with Bridge()` is for asyncio. Under trio, use a Supervisor.")
        opening = self._open(loop)
        try:
            await opening.wait()
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise
        self._body = asyncio.current_task()
        self._life.when_done(loop, self._cancel_body)
        return SupervisorProxy(Async(self._thread), self._supervisor)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        body, self._body = self._body, None
        if body is not None and self._has_cancelled_body:
            body.uncancel()
        if not self._thread.is_lost:
            with self._closing(error):
                await self._life.wait()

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
                self._life.block()

    def _open(self, loop: asyncio.AbstractEventLoop | None) -> Call[None]:
        """Start the supervisor's life. The call that it returns ends once that is open."""
        if hasattr(self, "_thread"):
            raise invalid("A Bridge can be opened only once. Make a new one.")
        self._thread = TrioThread(loop)
        opening: Call[None] = Call(self._thread)
        self._life = self._thread.start(partial(self._live, opening.outcome))
        opening.scope = self._body_scope
        return opening

    async def _live(self, opened: Future[None]) -> None:
        try:
            with self._body_scope:
                async with self._supervisor:
                    opened.set_result(None)
                    await self._leaving.wait()
        except Exception as error:
            if opened.done():
                raise
            opened.set_exception(error)
        if not opened.done():
            opened.set_result(None)  # it was cancelled, and its waiter knows

    @contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[None]:
        """Let the supervisor drain or, after an error, abort all its work."""
        try:
            self._thread.soon(self._leaving.set if error is None else self._body_scope.cancel)
            yield
        finally:
            self._thread.stop(wait=self._life.outcome.done())

    def _cancel_body(self) -> None:
        """The supervisor has failed, and says why from the `async with`."""
        if self._body is not None:
            self._has_cancelled_body = self._body.cancel()
