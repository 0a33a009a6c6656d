"""The cancel scope that an actor's messages run in."""

import math
from types import TracebackType

import trio
from trio.lowlevel import current_task, enable_ki_protection


class MessageScope:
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
        traceback: TracebackType | None,
    ) -> bool:
        if error is None and self._is_as_new():
            return False
        scope, self._scope = self._scope, None
        assert scope is not None
        return scope.__exit__(kind, error, traceback)

    def _is_as_new(self) -> bool:
        """Not if it is cancelled, nor if the message left a timeout or a nursery open.

        Leaving the scope then raises trio's error for that, so the next message is not blamed.
        """
        has_no_deadline = trio.current_effective_deadline() == math.inf
        return has_no_deadline and self._task.child_nurseries == self._nurseries

    @enable_ki_protection
    def close(self) -> None:
        if self._scope is not None:
            self._scope.__exit__(None, None, None)
