"""Which conversations last ended in an `Err`. The store calls those done, like any result."""

import msgspec

from retinue.agents.results import Err
from retinue.durable.controls import read_outcome
from retinue.durable.formats import earlier_try
from retinue.stores import ops
from retinue.stores.link import Link

_READS_AT_ONCE = 200  # the page asks each second, so the rest follow


class Failures:
    """A supervisor's service. An outcome is read once, unless its key may run it again."""

    def __init__(self) -> None:
        self._is_err: dict[str, bool] = {}
        self._may_change: set[str] = set()

    async def marked(self, link: Link, recent: list[ops.Activity]) -> list[ops.Activity]:
        done = [each.latest for each in recent if each.state == "done"]
        is_err = {id: self._is_err[id] for id in done if id in self._is_err}
        may_change = self._may_change & set(done)
        due = [id for id in done if id not in is_err] + [id for id in done if id in may_change]
        reads = {id: link.submit(ops.Read(id, ops.PAST_EVERY_EVENT)) for id in due[:_READS_AT_ONCE]}
        for id, read in reads.items():
            status = await read.get()
            outcome = read_outcome(status.outcome) if status and status.outcome else None
            is_err[id] = outcome is not None and isinstance(outcome.result, Err)
            if status and (outcome is None or earlier_try(outcome)):
                may_change.add(id)
            else:
                may_change.discard(id)
        self._is_err, self._may_change = is_err, may_change
        return [
            msgspec.structs.replace(each, state="failed") if is_err.get(each.latest) else each
            for each in recent
        ]
