"""What all the actors of one supervisor share: its nursery, thread, services and `on_event`.

`supervision.Tree` adds the actors themselves, and opens and closes all this.
"""

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from threading import get_ident
from typing import Any, TypeVar

import trio

from retinue.actors.portal import wrong_loop
from retinue.actors.tasks import Signal, start_task
from retinue.actors.user_code import call_in_place
from retinue.checks import invalid
from retinue.errors import NotRunningError, leaves
from retinue.messages.events import Event, copy_event

T = TypeVar("T")

logger = logging.getLogger("retinue")


class Root:
    nursery: trio.Nursery
    token: trio.lowlevel.TrioToken

    def __init__(self, on_event: Callable[[Event], object] | None) -> None:
        if on_event is not None and (
            not callable(on_event) or inspect.iscoroutinefunction(on_event)
        ):
            raise invalid("on_event must be a plain function. To await, pass events to a task.")
        self.on_event = on_event
        self.open = False
        self.unsettled = 0
        """How many jobs a shutdown must wait for."""
        self.pinned: tuple[tuple[ContextVar[Any], Any], ...] = ()
        """The context variables that hold for all work here, whoever sent it."""
        self._idle = Signal()
        self._body = trio.CancelScope()
        self._error: BaseException | None = None
        self._services: dict[type, Any] = {}
        self._thread: int | None = None

    @property
    def is_in_thread(self) -> bool:
        """Whether the current code runs in this supervisor's thread, or it has none now."""
        return self._thread is None or self._thread == get_ident()

    def check_thread(self) -> None:
        """Refuse a call from another thread, which would fail halfway and never settle its job."""
        if self._thread is not None and self._thread != get_ident():
            raise wrong_loop(
                "This belongs to a supervisor on another thread. With a Bridge, use the proxy "
                "that spawn() returned. Make a sync tool or route async, or use "
                "asyncio.run_coroutine_threadsafe or trio.from_thread in it."
            )

    def check_open(self) -> None:
        self.check_thread()
        if not self.open:
            raise NotRunningError("The supervisor is not open. Use it inside its `async with`.")

    def service(self, kind: type[T]) -> T:
        """This supervisor's one `kind`, made on first use. Its `aclose` is called at the end."""
        try:
            service: T = self._services[kind]
        except KeyError:
            service = self._services[kind] = kind()
        return service

    def shared_variables(self) -> Context:
        """A new context for work that serves many senders, and so has the variables of none."""
        variables = Context()
        for variable, value in self.pinned:
            variables.run(variable.set, value)
        return variables

    def start_shared(self, work: Callable[[], Awaitable[object]]) -> None:
        """Start a task that outlives the request that happens to need it first."""
        self.shared_variables().run(lambda: start_task(self.nursery, work))

    def publish(self, event: Event) -> None:
        try:
            if self.on_event is not None:
                call_in_place(self.on_event, copy_event(event))
        except Exception:
            logger.exception("on_event failed on %s", type(event).__name__)

    def job_settled(self) -> None:
        self.unsettled -= 1
        if self._idle and not self.unsettled:
            self._idle.notify()

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def fail(self, error: BaseException) -> None:
        """Cancel the body of the supervisor's `async with`, and raise `error` from it."""
        if self._error is None:
            self._error = error
        self._body.cancel()

    def interrupt(self, error: BaseException) -> None:
        """Pass on the Ctrl-C or `sys.exit()` in `error`, which is meant for the program."""
        for leaf in leaves(error):
            if not isinstance(leaf, trio.Cancelled | Exception):
                self.fail(leaf)
