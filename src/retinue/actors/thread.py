"""Which loop the current code runs on, and whether trio is a guest in this thread."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from contextvars import Context
from typing import Any, Protocol

from sniffio import thread_local

from retinue.actors.tasks import Signal


class Host(Protocol):
    """What the rest of Retinue needs of `guest.Guest`, which only asyncio programs import."""

    def call(self, function: Callable[[], Any]) -> Awaitable[Any]:
        """Call users' code in an asyncio task. As under trio, it runs in its caller's context."""

    def in_place(self) -> AbstractContextManager[None]:
        """Let users' sync code, and the tasks that it starts, see asyncio as the running loop."""

    def has_timer(self, is_ours: Callable[[Context], bool]) -> bool:
        """Whether code with such variables has a sleep or a timeout pending on the loop."""

    def has_callback(self, is_ours: Callable[[Context], bool]) -> bool:
        """Whether code with such variables is about to run on the loop."""

    def takes_waits(self) -> bool:
        """Whether the current asyncio task works for no call, so that no actor waits with it."""

    def wait(self, signal: Signal, abort: Callable[[], object] | None = None) -> Awaitable[None]:
        """Such a task's wait, which needs no trio task and so costs half as much.

        With `abort`, a cancel calls that, and is held back until the signal comes.
        """


class _Here(threading.local):
    guest: Host | None = None


HERE = _Here()


def in_trio() -> bool:
    """A guest and its host share a thread, so this goes by whose step is running."""
    return thread_local.name == "trio"
