"""Which conversations last ended in an `Err`. The store calls those done, like any result."""

import msgspec

from retinue.agents.results import Err
from retinue.runtime.hosted.controls import read_outcome
from retinue.stores import ops
from retinue.stores.link import Link

_READS_AT_ONCE = 200  # the page asks each second, so the rest follow


class Failures:
    """A supervisor's service. An outcome never changes, so each is read once."""

    def __init__(self) -> None:
        self._is_err: dict[str, bool] = {}

    async def marked(self, link: Link, recent: list[ops.Activity]) -> list[ops.Activity]:
        done = [each.latest for each in recent if each.state == "done"]
        is_err = {id: self._is_err[id] for id in done if id in self._is_err}
        unread = [id for id in done if id not in is_err][:_READS_AT_ONCE]
        for id, read in [(id, link.submit(ops.Read(id, ops.PAST_EVERY_EVENT))) for id in unread]:
            status = await read.get()
            outcome = status.outcome if status else None
            is_err[id] = outcome is not None and isinstance(read_outcome(outcome).result, Err)
        self._is_err = is_err
        return [
            msgspec.structs.replace(each, state="failed") if is_err.get(each.latest) else each
            for each in recent
        ]
