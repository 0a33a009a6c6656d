"""How a call that format 1 left half done finds its sends again, whose ids were made otherwise."""

import itertools

from retinue.durable.journal import StoredJournal
from retinue.stores.ops import PAST_EVERY_EVENT, Read
from retinue.stores.store import Link

_PAGE = 32


async def by_position(
    link: Link, journal: StoredJournal, call_id: str | None, agent: str
) -> str | None:
    """A call with no `rerun` on record has only numbered its sends. Take the next to `agent`.

    The numbers have gaps, so they are read a page at a time.
    """
    for first in itertools.count(1, _PAGE):
        ids = [f"{call_id}-{number}-{journal.nonce}" for number in range(first, first + _PAGE)]
        calls = [link.submit(Read(id, PAST_EVERY_EVENT)) for id in ids]
        found = [await call.get() for call in calls]
        for id, status in zip(ids, found, strict=True):
            if status is not None and status.agent == agent and id not in journal.rejoined:
                journal.rejoined.add(id)
                return id
        if not any(found):
            break
    return None


def by_note(journal: StoredJournal, name: str) -> str:
    """Any other call has noted the id of each send under the name of its ask."""
    return journal.notes.names.get(name, name)


async def was_sent(link: Link, journal: StoredJournal, id: str) -> bool:
    """Whether an id that is too long today is in use."""
    return id in journal.notes.outcomes or await link.do(Read(id, PAST_EVERY_EVENT)) is not None
