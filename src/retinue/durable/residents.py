"""The hosted conversations that are in memory, and the kinds whose factories make their agents.

A conversation is loaded when a turn of it is claimed, and is kept for a short time afterwards.
"""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

import attrs
import trio

from retinue.actors.actor import cell_of
from retinue.actors.mailbox import DEFAULT_CAPACITY, Cell
from retinue.actors.supervision import Branch
from retinue.actors.user_code import call_back
from retinue.agents.base import BaseAgent, as_hosted
from retinue.agents.journal import Hosted
from retinue.agents.records import Conversation, Settled
from retinue.durable.formats import corrupt, records_in, replay
from retinue.durable.leases import LeaseLost, read_leased
from retinue.durable.names import NO_FOLDER, id_in, queue_for, readable, unescaped
from retinue.stores.ops import Claimed, Entries, ReadHistory, Renew
from retinue.stores.store import Link
from retinue.tools.belongings import BELONGINGS, Belongings

Factory: TypeAlias = Callable[[str], BaseAgent | Awaitable[BaseAgent]]

IDLE_SECONDS = 2.0


@attrs.frozen
class Kind:
    """What one call of `host()` was given, and the group that its agents run in."""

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
    """A conversation up to its turn number `through` and `length` entries on, and its agent."""

    name: str
    generation: int
    conversation: Conversation = attrs.Factory(lambda: Conversation(()))
    through: int = 0
    length: int = 0
    hosted: Hosted | None = None
    belongings: Belongings | None = None
    idle_since: float = 0.0

    @property
    def cell(self) -> Cell | None:
        return cell_of(self.hosted.actor) if self.hosted else None

    @property
    def is_blank(self) -> bool:
        return not (self.through or self.length)

    @property
    def is_replaceable(self) -> bool:
        """Whether a new agent from the factory would be as good as this one."""
        return self.belongings is None or not self.belongings.have_changed

    def catch_up(self, read: Entries) -> None:
        conversation, ended = self.conversation, len(read.entries) - read.length
        for record in records_in(read.entries[:ended]):
            replay(conversation, record)
        conversation.was_replaced = False
        for record in records_in(read.entries[ended:]):
            replay(conversation, record)
            if isinstance(record, Settled):  # It is that of a turn which could not be folded.
                conversation.was_replaced, conversation.last_added = True, None
        self.length = read.length

    async def start_agent(self, kind: Kind) -> Hosted:
        """Make the agent from today's code, unless it is still running."""
        if self.hosted is None or self.cell is None or self.cell.closed:
            self.dismiss()
            self.belongings = Belongings()
            BELONGINGS.set(self.belongings)
            made = await call_back(kind.factory, id_in(self.name))
            hosted = as_hosted(made, readable(self.name), unescaped(kind.name), self.conversation)
            kind.branch.spawn(hosted.actor, None, DEFAULT_CAPACITY)
            self.hosted = hosted
        return self.hosted

    def dismiss(self) -> None:
        if (cell := self.cell) is not None and isinstance(cell.parent, Branch):
            cell.close("it left memory")
            cell.parent.drop(cell)
        self.hosted = None


class Residents:
    """The idle residents. They have no lease, so `load` reads what other workers have added."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._idle: dict[str, Resident] = {}  # The longest idle comes first.

    async def load(self, claimed: Claimed) -> Resident:
        name = claimed.lease.agent
        kept = self._idle.get(name)
        if kept and (
            kept.generation != claimed.generation or kept.through > claimed.through or kept.length
        ):
            self.evict(name)
        resident = self._idle.pop(name, None) or Resident(name, claimed.generation)
        if resident.through != claimed.through or claimed.length:
            try:
                resident.catch_up(await self._read(claimed, resident.through or None))
            except BaseException:
                resident.dismiss()
                raise
        resident.through = claimed.through
        return resident

    async def _read(self, claimed: Claimed, after: int | None) -> Entries:
        read = await read_leased(self._link, ReadHistory(claimed.lease.agent, after))
        if read.generation != claimed.generation or read.length > claimed.length:
            raise LeaseLost("its conversation has changed since it was claimed")
        if read.length < claimed.length:
            if await read_leased(self._link, Renew(claimed.lease)) is None:
                raise LeaseLost("another worker has ended it since it was claimed")
            raise corrupt("a part of the journal is missing")
        return read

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
