"""Which loop the current code runs on, and whether trio is a guest in this thread."""

import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from sniffio import thread_local


class Host(Protocol):
    """What trio's side needs of `guest.Guest`, which only asyncio programs import."""

    def call(self, function: Callable[[], Any]) -> Awaitable[Any]: ...
    def in_place(self) -> AbstractContextManager[None]: ...


class _Here(threading.local):
    guest: Host | None = None


HERE = _Here()


def in_trio() -> bool:
    """A guest and its host share a thread, so this goes by whose step is running."""
    return thread_local.name == "trio"
