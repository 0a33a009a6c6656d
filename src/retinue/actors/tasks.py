"""Starting, waking and cancelling trio tasks, in the forms that the actor loop needs.

Ctrl-C raises in whatever code is running, which must never be our bookkeeping. So our tasks are
protected, by `start_task` or by `enable_ki_protection` on their function, and so is each change of
state that users' code can call. What they call inherits the protection, and trio raises in the main
task instead. `user_code.call` turns the protection off again.
"""

import math
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import (
    Abort,
    RunVar,
    Task,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

AWAITED_ASYNCIO: ContextVar[Task | None] = ContextVar("retinue.awaited_asyncio", default=None)
"""The task, once `run_in` has seen it await asyncio. `user_code` makes that an error."""

_PROBE: ContextVar[None] = ContextVar("retinue.probe")
_being_cancelled: RunVar[list[trio.CancelScope] | None] = RunVar("retinue.cancelling", default=None)


def start_task(
    nursery: trio.Nursery,
    work: Callable[[*Ts], Awaitable[object]],
    *arguments: *Ts,
    name: str | None = None,
) -> None:
    """Start a task that Ctrl-C cannot land in."""
    nursery.start_soon(_protected, work, arguments, name=name or work)


@enable_ki_protection
async def _protected(work: Callable[..., Awaitable[object]], arguments: tuple[Any, ...]) -> None:
    await work(*arguments)


async def each(
    items: Sequence[T], do: Callable[[T], Coroutine[Any, Any, object]], width: int
) -> None:
    """Do `width` items at a time. The first error cancels the rest, and is raised as itself."""
    remaining = iter(items)
    errors: list[Exception] = []

    @enable_ki_protection  # A frame of `start_task` would end up in the traceback of a cancel.
    async def work() -> None:
        try:
            for item in remaining:
                await run_in(copy_context(), do(item))
        except Exception as error:
            errors.append(error)
            nursery.cancel_scope.cancel()
        except trio.Cancelled as cancelled:
            # The nursery keeps it until all have ended, and its frames would keep all they hold.
            raise cancelled.with_traceback(None) from None

    try:
        async with trio.open_nursery() as nursery:
            for _ in range(min(width, len(items))):
                nursery.start_soon(work)
    finally:
        if errors:  # An error wins over a cancel, which may be a mere interruption.
            raise errors[0]


def is_within(ancestor: Task | None) -> bool:
    """Whether the current task is `ancestor`, or runs in a nursery somewhere beneath it."""
    task = current_task()
    while task is not ancestor and task.parent_nursery is not None:
        task = task.parent_nursery.parent_task
    return task is ancestor


@types.coroutine
def run_in(variables: Context, work: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await `work` in the current task, but with other context variables.

    A new task, or a change of `task.context`, would cost each message a trip through the scheduler.
    """
    task = current_task()
    home = task.context
    resume: Callable[[Any], Any] = work.send
    given: Any = None
    while True:
        try:
            # Trio changes the task's context while it runs a call from a sync tool's thread.
            request = variables.run(resume, given) if task.context is home else resume(given)
        except StopIteration as end:
            value: T = end.value
            return value
        finally:
            given = None  # It may hold an exception, whose traceback holds this frame.
        if request is _PROBE:
            resume, given = work.send, variables
            continue
        if request is None or hasattr(request, "_asyncio_future_blocking"):
            variables.run(AWAITED_ASYNCIO.set, task)
        try:
            resume, given = work.send, (yield request)
        except BaseException as error:
            resume, given = work.throw, error


@types.coroutine
def current_variables() -> Generator[Any, Any, Context]:
    """The current context itself, where Python offers only a copy. It does not pause.

    It is the task's own, or else that of the nearest `run_in`, which answers the probe.
    """
    token, own = _PROBE.set(None), current_task().context
    is_own = _PROBE in own
    _PROBE.reset(token)
    return own if is_own else (yield _PROBE)


def cancel_cascading(scope: trio.CancelScope) -> None:
    """Cancel a scope whose tasks, as they are cancelled, may call this for further scopes.

    The outermost call cancels those further scopes in a loop, so no depth can overflow the stack.
    """
    if (scopes := _being_cancelled.get()) is not None:
        scopes.append(scope)
        return
    _being_cancelled.set(scopes := [scope])
    try:
        while scopes:
            scopes.pop().cancel()
    finally:
        _being_cancelled.set(None)


class Signal(dict[Task | Callable[[], None], None]):
    """Like `trio.Event`, but reusable and smaller: it is just the tasks that wait for it.

    It remembers nothing, so check the condition first and wait in a loop. An asyncio task is here
    as the function that wakes it.
    """

    __slots__ = ()

    @enable_ki_protection
    async def wait(self) -> None:
        task = current_task()
        self[task] = None
        await wait_task_rescheduled(types.MethodType(self._leave, task))

    @enable_ki_protection
    def notify(self) -> None:
        for waiter in self:
            reschedule(waiter) if isinstance(waiter, Task) else waiter()
        self.clear()

    def _leave(self, task: Task, _: object) -> Abort:
        del self[task]
        return Abort.SUCCEEDED


class ReusedScope:
    """Like a new cancel scope for each `with`, except that one which nobody cancelled is kept.

    A new one would cost a third of a small message. The task that makes this must `close` it.
    """

    __slots__ = ("_nurseries", "_scope", "_task")

    def __init__(self) -> None:
        self._task = current_task()
        self._nurseries = self._task.child_nurseries
        self._scope: trio.CancelScope | None = None

    @enable_ki_protection
    def __enter__(self) -> trio.CancelScope:
        if self._scope is None:
            self._scope = trio.CancelScope().__enter__()
        return self._scope

    @enable_ki_protection
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: types.TracebackType | None,
    ) -> bool:
        if error is None and self._is_as_new():
            return False
        scope, self._scope = self._scope, None
        assert scope is not None
        return scope.__exit__(kind, error, traceback)

    def _is_as_new(self) -> bool:
        """Whether the scope was not cancelled, and the body left no timeout or nursery open.

        If it left one open, leaving the scope raises trio's error, so the next body is not blamed.
        """
        has_no_deadline = trio.current_effective_deadline() == math.inf
        return has_no_deadline and self._task.child_nurseries == self._nurseries

    @enable_ki_protection
    def close(self) -> None:
        if self._scope is not None:
            self._scope.__exit__(None, None, None)
