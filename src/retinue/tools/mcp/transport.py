"""What carries one session's messages."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from retinue.errors import RetinueError

MAX_MESSAGE_BYTES = 64 * 2**20
TOO_LARGE = f"It sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB. Ask it for less at once"


class Transport(ABC):
    """Used once. Whoever notices that the server has gone says so with `lose`."""

    def __init__(self) -> None:
        self.scope = trio.CancelScope()  # around the whole session
        self.reason = ""  # why it was lost, once it is

    def lose(self, reason: str) -> None:
        self.reason = self.reason or reason
        self.scope.cancel()

    @abstractmethod
    def streams(self) -> AbstractAsyncContextManager[Any]:
        """The pair of streams that the SDK's client reads and writes."""

    @abstractmethod
    def failure(self) -> RetinueError:
        """Why it was lost, with all that helps to find the cause and no secret."""
