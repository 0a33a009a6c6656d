"""The interface of a store."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from retinue.errors import RetinueError
from retinue.stores.ops import Notice, Op

FORMAT = 1


@attrs.frozen
class Timing:
    """In seconds: how long a lease lasts, a write is retried, and a settled handle is kept."""

    lease: float = 10.0
    patience: float = 30.0
    retention: float = 7 * 24 * 3600.0


class Store(ABC):
    """One process's connection. It runs one batch at a time."""

    durable = True

    def __init__(self, timing: Timing, notify: Callable[[Notice], None]) -> None:
        self.timing = timing
        self.notify = notify
        self.process = os.urandom(8).hex()  # whom notices are addressed to

    @abstractmethod
    async def open(self) -> None:
        """Connect, and check the format and the settings. Notices from here on are not missed."""

    @abstractmethod
    async def execute(self, number: int, ops: Sequence[Op[Any]]) -> list[Any]:
        """Do the operations in order, atomically and durably, and return their answers.

        After `unavailable`, the same batch may be tried again under the same `number`. It then
        takes effect once, and never after a batch with a higher number.
        """

    @abstractmethod
    async def listen(self) -> None:
        """Pass on other processes' notices until cancelled, through any outage."""

    @abstractmethod
    async def aclose(self) -> None: ...


def unavailable(store: str, cause: object) -> RetinueError:
    """A fault that may pass. Whether the write took effect is unknown."""
    return RetinueError(f"The store {store} is unavailable: {cause}", code="STORE_UNAVAILABLE")


def unreadable(store: str, cause: object) -> RetinueError:
    return RetinueError(
        f"The store {store} is corrupt, or is not Retinue's: {cause}. Restore a backup, or name "
        "another store.",
        code="STORE_CORRUPT",
    )


def too_new(store: str, version: object) -> RetinueError:
    return RetinueError(
        f"The store {store} has format {version}, and this Retinue reads {FORMAT}. Nothing was "
        "changed. Upgrade Retinue.",
        code="STORE_FORMAT",
    )
