"""Takes the waiting rows through the team, a few at a time."""

import os
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, cast

import attrs
import trio
from msgspec.structs import replace

from retinue import (
    ApprovalRequest,
    Budget,
    Err,
    Handle,
    ModelFailure,
    Result,
    RetinueError,
    Supervisor,
)
from retinue.agents.budgets import Meters, has_tool_call
from retinue.checks import invalid
from retinue.cli.approver import TerminalApprover
from retinue.cli.batch.lines import error_for, line_for
from retinue.cli.batch.progress import Progress
from retinue.cli.batch.results import Results
from retinue.cli.batch.sheet import Row
from retinue.cli.deferred import Deferred
from retinue.cli.exits import Exit
from retinue.cli.outcome import stop_of
from retinue.cli.target import Target
from retinue.messages.approvals import Decision
from retinue.messages.usage import NO_USAGE, Usage

MAX_REJECTED_KEYS = 20

# These say nothing about a row, so every other row would meet them too.
_ENDS_THE_RUN = {"INVALID_OPTIONS", "STORE_UNAVAILABLE"}


@attrs.define
class Runner:
    _target: Target
    _results: Results
    _progress: Progress
    _concurrency: int
    _budget: Budget | None
    _store: str | None
    _yes: bool
    _rejected_keys: int = attrs.field(default=0, init=False)  # in a row

    async def run(self, rows: Iterator[Row]) -> Exit:
        approver = TerminalApprover(self._yes)
        approver.pause = self._progress.canvas.paused
        batch = sha256(os.fsencode(self._results.path.absolute())).hexdigest()[:8]

        async def ask(request: ApprovalRequest) -> Decision:
            return await approver(_naming_the_row(request))

        def is_ours(request: ApprovalRequest) -> bool:
            return re.search(rf"/row-\d+-{batch}", request.path[0]) is not None

        async with (
            self._target.hosted(
                approve=ask,
                max_running=self._concurrency,
                budget=self._budget,
                store=self._store,
                drain_timeout=0,
            ) as supervisor,
            trio.open_nursery() as helpers,
        ):
            helpers.start_soon(self._progress.animate)
            if self._store is not None:  # where another process may take a row, and defer its calls
                helpers.start_soon(Deferred(supervisor, is_ours, ask).answer_all)
            async with trio.open_nursery() as workers:
                for _ in range(self._concurrency):
                    workers.start_soon(self._work, supervisor, rows, batch)
            helpers.cancel_scope.cancel()
        return self._progress.status

    async def _work(self, supervisor: Supervisor, rows: Iterator[Row], batch: str) -> None:
        main = self._target.team.main
        peers = {name for role in self._target.roles for name in role.links("peers")} - {main}
        while not self._progress.is_out_of_budget and (row := next(rows, None)):
            if row.fault:
                self._record(supervisor, row, invalid(row.fault), NO_USAGE)
                await trio.lowlevel.checkpoint()
                continue
            # The same in every run, so that with a store the next one rejoins an unfinished turn.
            id = f"row-{row.number}-{batch}{row.fingerprint[:16]}"
            handle = supervisor.address(main, id).send(row.prompt, key="row")
            await self._finish(supervisor, row, handle)
            for name in [*peers, main]:
                await supervisor.address(name, id).delete()
            if self._rejected_keys >= MAX_REJECTED_KEYS:
                raise RetinueError(
                    f"The provider rejected the API key for {MAX_REJECTED_KEYS} rows on end. "
                    "Check the key, and run the same command again."
                )

    async def _finish(self, supervisor: Supervisor, row: Row, handle: Handle[Result[Any]]) -> None:
        try:
            result = await handle.result()
        except Exception as error:
            if isinstance(error, RetinueError) and error.code in _ENDS_THE_RUN:
                raise
            self._record(supervisor, row, error, handle.usage)
        except trio.Cancelled:
            if handle.state == "done":  # in the same instant as Ctrl-C
                self._record(supervisor, row, handle._job.outcome(), handle.usage)
            raise
        else:
            self._record(supervisor, row, result, handle.usage)
        finally:
            self._progress.usage += handle.usage

    def _record(
        self, supervisor: Supervisor, row: Row, outcome: Result[Any] | Exception, usage: Usage
    ) -> None:
        stopped = stop_of(outcome)
        if stopped == "budget" and _is_spent(supervisor):
            self._progress.is_out_of_budget = True
            if not usage.requests:
                return  # it never began
        error = error_for(row, outcome)
        self._results.add(row, line_for(row, outcome, error, usage))
        self._progress.add(error, stopped_early=stopped is not None)
        match outcome:
            case Err(error=ModelFailure(type="authentication")):
                self._rejected_keys += 1
            case _:
                self._rejected_keys = 0


def _naming_the_row(request: ApprovalRequest) -> ApprovalRequest:
    path = tuple(re.sub(r"/row-(\d+)-\w+$", r" (row \1)", name) for name in request.path)
    return replace(request, path=path)


def _is_spent(supervisor: Supervisor) -> bool:
    """Whether it is `--budget` that ran out, and not just one agent's."""
    meters = cast(Meters, supervisor._root.top.tallies)
    return any(meter.spent for meter in meters) or not has_tool_call(meters)
