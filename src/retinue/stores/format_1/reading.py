"""A conversation of format 1, from whichever store, and the wait for that format's workers."""

from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple, Protocol, TypeAlias

import msgspec
import trio

from retinue.errors import RetinueError
from retinue.pauses import awake_time
from retinue.stores.ops import StoredAgent, StoredHandle

PAGE = 100
"""How many conversations are read at once, unless they reach `PAGE_BYTES` first."""
PAGE_BYTES = 2 * 2**20

_POLL_SECONDS = 0.05
_JITTER_SECONDS = 0.02  # The end of a lease is not read more exactly than this.


class OldAgent(msgspec.Struct, frozen=True):
    """Its journal holds all its turns. Its handles have no numbers yet, and are oldest first."""

    agent: str
    now: int
    journal: list[bytes]
    handles: list[StoredHandle]
    queue: str | None = None
    since: int | None = None
    """Since when it has waited in `queue`."""
    has_crashed: bool = False
    """Whether its lease was never given back."""

    @property
    def size(self) -> int:
        return StoredAgent(self.agent, 0, 0, journal=self.journal, handles=self.handles).size


Upgrade: TypeAlias = Callable[[OldAgent], StoredAgent]


class Leases(NamedTuple):
    """When the last lease that has not run out ends, in Unix seconds, and the last token."""

    end: float | None
    token: int


class Reader(Protocol):
    """Reads a store of format 1, and changes nothing."""

    async def leases(self) -> Leases: ...

    async def version(self) -> object:
        """A value that changes when something is sent or run."""

    def names(self) -> AsyncGenerator[list[str]]:
        """Those of all conversations, in pages. One may come twice."""

    async def read(self, names: list[str]) -> list[OldAgent | None]:
        """The first few of them, and at least one."""


class OldWorkers:
    """Tells a dead worker's leases, which only need waiting out, from those of a live one."""

    def __init__(self, store: str, patience: float) -> None:
        self._store = store
        self._give_up = awake_time() + patience
        self._first: Leases | None = None

    async def wait(self, leases: Leases, token: int | None = None) -> None:
        """Sleep for a moment, or raise if a lease has been renewed, or taken since `token`."""
        first = self._first = self._first or leases
        is_renewed = (leases.end or 0) > (first.end or 0) + _JITTER_SECONDS
        if is_renewed or leases.token != (first.token if token is None else token):
            raise self._refusal("is still running turns in it. Stop all those workers")
        if awake_time() > self._give_up:
            raise self._refusal(
                "holds a lease in it. Stop all those workers, let their leases run out"
            )
        await trio.sleep(_POLL_SECONDS)

    def _refusal(self, cause: str) -> RetinueError:
        return RetinueError(
            f"The store {self._store} must be migrated from format 1, but a worker of an older "
            f"Retinue {cause}, and start this one again. Nothing was changed.",
            code="STORE_FORMAT",
        )
