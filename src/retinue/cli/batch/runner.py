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
    Ok,
    Result,
    RetinueError,
    Supervisor,
)
from retinue.agents.budgets import Meters, has_tool_call
from retinue.cli.approver import TerminalApprover
from retinue.cli.batch.lines import error_for, line_for
from retinue.cli.batch.progress import Progress
from retinue.cli.batch.results import Results
from retinue.cli.batch.sheet import Row
from retinue.cli.exits import Exit
from retinue.cli.target import Target
from retinue.teams import Team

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
        approver.pause = self._progress.paused
        async with (
            self._target.hosted(
                approve=lambda request: approver(_naming_the_row(request)),
                max_running=self._concurrency,
                budget=self._budget,
                store=self._store,
                drain_timeout=0,
            ) as supervisor,
            trio.open_nursery() as display,
        ):
            display.start_soon(self._progress.animate)
            async with trio.open_nursery() as workers:
                for _ in range(self._concurrency):
                    workers.start_soon(self._work, supervisor, rows)
            display.cancel_scope.cancel()
        return self._progress.status

    async def _work(self, supervisor: Supervisor, rows: Iterator[Row]) -> None:
        team, batch = self._target.team, os.fsencode(self._results.path.absolute())
        prefix = sha256(batch).hexdigest()[:8]
        while not self._progress.is_out_of_budget and (row := next(rows, None)):
            # The same in every run, so that with a store the next one rejoins an unfinished turn.
            id = f"row-{row.number}-{prefix}{row.fingerprint[:16]}"
            handle = supervisor.address(team.main, id).send(row.prompt, key="row")
            await self._finish(supervisor, row, handle)
            for name in [*self._peers(), team.main]:
                await supervisor.address(name, id).delete()
            if self._rejected_keys >= MAX_REJECTED_KEYS:
                raise RetinueError(
                    f"The provider rejected the API key for {MAX_REJECTED_KEYS} rows on end. "
                    "Check the key, and run the same command again."
                )

    async def _finish(self, supervisor: Supervisor, row: Row, handle: Handle[Result[Any]]) -> None:
        try:
            await handle.result()
        except Exception as error:
            if isinstance(error, RetinueError) and error.code in _ENDS_THE_RUN:
                raise
            self._record(supervisor, row, error, handle)
        except trio.Cancelled:
            if handle.state == "done":  # in the same instant as Ctrl-C
                self._record(supervisor, row, handle._job.outcome(), handle)
            raise
        else:
            self._record(supervisor, row, handle._job.outcome(), handle)
        finally:
            self._progress.usage += handle.usage

    def _record(
        self,
        supervisor: Supervisor,
        row: Row,
        outcome: Result[Any] | Exception,
        handle: Handle[Any],
    ) -> None:
        stopped = _stop_of(outcome)
        if stopped == "budget" and _is_spent(supervisor):
            self._progress.is_out_of_budget = True
            if not handle.usage.requests:
                return  # it never began
        self._results.add(row, line_for(row, outcome, handle.usage))
        self._progress.add(error_for(row, outcome), stopped_early=stopped is not None)
        match outcome:
            case Err(error=ModelFailure(type="authentication")):
                self._rejected_keys += 1
            case _:
                self._rejected_keys = 0

    def _peers(self) -> set[str]:
        team = self._target.team
        roles = team._roles.values() if isinstance(team, Team) else ()
        return {name for role in roles for name in role.links("peers")} - {team.main}


def _naming_the_row(request: ApprovalRequest) -> ApprovalRequest:
    path = tuple(re.sub(r"/row-(\d+)-\w+$", r" (row \1)", name) for name in request.path)
    return replace(request, path=path)


def _is_spent(supervisor: Supervisor) -> bool:
    """Whether it is `--budget` that ran out, and not just one agent's."""
    meters = cast(Meters, supervisor._root.top.tallies)
    return any(meter.spent for meter in meters) or not has_tool_call(meters)


def _stop_of(outcome: Result[Any] | Exception) -> str | None:
    """Why a turn stopped early. One that owed an output says so only in its failure's message."""
    if isinstance(outcome, Err) and outcome.error.kind == "parse":
        return outcome.error.message.partition("stopped (")[2].partition(")")[0] or None
    return outcome.stopped if isinstance(outcome, Ok) else None
