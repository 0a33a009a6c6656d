"""What is read of a transcript before a caller who is no operator may copy or remove its turns."""

from collections import Counter
from collections.abc import Iterable, Iterator

from retinue.agents import records
from retinue.agents.actions import Acted
from retinue.durable.formats import decode, read_summary
from retinue.durable.names import escaped
from retinue.serve.exchange import MAX_BODY
from retinue.serve.responses import Refused
from retinue.stores import ops
from retinue.stores.store import Link

# A fork costs its caller nothing, so it may store no more than one send could.
MAX_FORK_BYTES = MAX_BODY
MAX_FORK_TURNS = 1000

_PAGE = 20
_ACTIONS = "(actions of workflows)"


async def check_fork(link: Link, agent: str, before: str | None) -> None:
    """Refuse if the turns before that one are past a limit. It reads little beyond the limit."""
    place: int | str | None = None if before is None else escaped("before", before)
    turns = size = 0
    while (found := await link.do(ops.ReadTurns(agent, _PAGE, place))) and found.turns:
        ended = [turn for turn in found.turns if turn.ended_at is not None]
        turns, size = turns + len(ended), size + sum(turn.size for turn in ended)
        if turns > MAX_FORK_TURNS or size > MAX_FORK_BYTES:
            raise Refused(
                f"Only an operator may fork more than {MAX_FORK_TURNS:,} turns or "
                f"{MAX_FORK_BYTES >> 20} MiB. Pass an earlier turn as `before`.",
                code="FORBIDDEN",
            )
        place = found.turns[0].number


async def calls_from(link: Link, agent: str, first: str | None) -> Counter[str]:
    """How often each tool was called from that turn on, or in all turns.

    The names of a run's actions do not outlast its handle, so they are counted together.
    """
    calls, place, count = Counter[str](), None, 1
    if first is not None and not await link.do(ops.ReadTurns(agent, 0, escaped("turn", first))):
        return calls
    while (found := await link.do(ops.ReadTurns(agent, count, place))) and found.turns:
        for turn in reversed(found.turns):
            calls.update(_tools_in(found.journal if turn.status == "running" else [turn.entry]))
            if turn.summary and (actions := read_summary(turn.summary).actions):
                calls[_ACTIONS] += actions
            if turn.handle == first:
                return calls
        place, count = found.turns[0].number, _PAGE
    return calls


def _tools_in(entries: Iterable[bytes | None]) -> Iterator[str]:
    """A running turn's records are read, since its messages lack a step that has calls open."""
    actions = set[str]()
    for entry in filter(None, entries):
        for record in decode(entry, list[records.Record]):
            match record:
                case records.Added(messages):
                    yield from (call.name for message in messages for call in message.calls)
                case records.Stepped(message=message):
                    yield from (call.name for call in message.calls)
                case Acted(name) if name not in actions:
                    actions.add(name)
                    yield _ACTIONS
