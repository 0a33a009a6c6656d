"""The hosted agents that are in memory."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import attrs
import trio

from retinue.actors.branch import Branch
from retinue.actors.cell import DEFAULT_CAPACITY, Cell
from retinue.agents.base import BaseAgent
from retinue.agents.hooks import call_back
from retinue.agents.records import Record
from retinue.agents.state import Conversation
from retinue.checks import check_type, invalid
from retinue.durable.formats import corrupt, decode
from retinue.durable.names import NO_FOLDER, id_in, queue_for, readable, unescaped
from retinue.durable.replay import replay
from retinue.errors import RetinueError
from retinue.stores.ops import Claimed, ReadJournal
from retinue.stores.store import Link

Factory: TypeAlias = Callable[[str], BaseAgent | Awaitable[BaseAgent]]

IDLE_SECONDS = 2.0


class LeaseLost(Exception):
    """The store is out of reach, or has given the turn away. Its next owner will go on with it."""


@attrs.frozen
class Kind:
    name: str
    factory: Factory
    max_running: int
    branch: Branch
    description: str | None
    place: str | None
    """Where its turns act, if that matters. A turn that is tied to one place runs in no other."""

    @property
    def queues(self) -> list[str]:
        own = NO_FOLDER if _has_no_folder(self.place) else self.place
        return list(dict.fromkeys([queue_for(self.name, own), self.name]))

    def takes(self, place: str | None) -> bool:
        """A turn that has no folder runs anywhere, except on the folder of another team."""
        if place is None or not _has_no_folder(place):
            return place in (None, self.place)
        if self.place is None or _has_no_folder(self.place):
            return True
        return self.place.startswith(place.removesuffix(NO_FOLDER))

    def queue_of(self, place: str | None) -> str:
        """Where a turn waits. One with no folder is set apart only once it has been refused."""
        if _has_no_folder(place):
            place = None if self.takes(place) else NO_FOLDER
        return queue_for(self.name, place)


def _has_no_folder(place: str | None) -> bool:
    return place is not None and place.endswith(f" in {NO_FOLDER}")


@attrs.define
class Resident:
    """A conversation that holds the first `length` entries of its journal, and its agent."""

    name: str
    generation: int
    conversation: Conversation = attrs.Factory(lambda: Conversation(()))
    length: int = 0
    agent: BaseAgent | None = None
    idle_since: float = 0.0

    @property
    def cell(self) -> Cell | None:
        return self.agent._cell if self.agent else None

    def catch_up(self, entries: list[bytes]) -> None:
        for entry in entries:
            for record in decode(entry, list[Record]):
                replay(self.conversation, record)
            self.length += 1
            self.conversation.was_replaced &= self.length > 1  # the first entry replaces nothing

    async def embody(self, kind: Kind) -> BaseAgent:
        """Make the agent from today's code, unless it is still running."""
        if self.agent is None or self.cell is None or self.cell.closed:
            self.dismiss()
            made = await call_back(kind.factory, id_in(self.name))
            check_type("What a host's factory returns", made, BaseAgent)
            agent = self._adopt(made)
            agent.name, agent._conversation = readable(self.name), self.conversation
            agent._kind = unescaped(kind.name)
            kind.branch.spawn(agent, None, DEFAULT_CAPACITY)
            self.agent = agent
        return self.agent

    def _adopt(self, made: BaseAgent) -> BaseAgent:
        """A factory may keep an agent for each id, but what one id's tools hold is theirs alone."""
        owner, identity = made._hosted_as or (None, None)
        if identity != id(made):  # It is new, or a copy that has taken the mark along.
            owner = None
        was_spawned = made._cell is not None and getattr(made._cell, "actor", None) is made
        if owner != self.name and (owner is not None or was_spawned):
            raise invalid(
                f"The factory gave {readable(self.name)} an agent that already has another "
                "conversation, whose messages its tools could read. Make a new one in each call: "
                "lambda id: Agent(...)."
            )
        made._hosted_as = self.name, id(made)
        return made if made._cell is None else made._copy()

    def dismiss(self) -> None:
        if (cell := self.cell) is not None and cell.branch is not None:
            cell.close("it left memory")
            cell.branch.drop(cell)
        self.agent = None


class Residents:
    """An idle agent has no lease, so another worker may have run its next turns meanwhile."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: dict[str, Resident] = {}  # the longest idle first

    async def load(self, claimed: Claimed) -> Resident:
        name = claimed.lease.agent
        kept = self._idle.get(name)
        if kept and (kept.generation != claimed.generation or kept.length > claimed.length):
            self.evict(name)
        resident = self._idle.pop(name, None) or Resident(name, claimed.generation)
        if resident.length < claimed.length:
            try:
                resident.catch_up(await self._read(name, resident.length, claimed.length))
            except BaseException:
                resident.dismiss()
                raise
        return resident

    async def _read(self, name: str, since: int, length: int) -> list[bytes]:
        try:
            entries = (await self._link.do(ReadJournal(name, since))).entries
        except RetinueError as error:
            if error.code == "STORE_CORRUPT":
                raise
            raise LeaseLost(error.message) from None
        if since + len(entries) < length:
            raise corrupt("a part of the journal is missing")
        return entries[: length - since]

    def keep(self, resident: Resident) -> None:
        resident.idle_since = trio.current_time()
        self._idle[resident.name] = resident

    def evict(self, name: str) -> None:
        if resident := self._idle.pop(name, None):
            resident.dismiss()

    def evict_all(self) -> None:
        for name in list(self._idle):
            self.evict(name)

    def evict_idle(self) -> None:
        since = trio.current_time() - IDLE_SECONDS
        for resident in [each for each in self._idle.values() if each.idle_since <= since]:
            self.evict(resident.name)
