"""The actions that only wait, for a signal or a time.

A hosted run's timer is a request in the store, which ends by the store's clock. Any other run
keeps its own. Either way the end is an arrival, in one order with the signals.
"""

import math
import time
from contextlib import ExitStack
from typing import Any

import trio

from retinue.actors.tasks import Signal
from retinue.agents.actions import Acted, Arrived, Consumed
from retinue.agents.requests import Requests
from retinue.checks import CENTURY
from retinue.errors import ActionError, text_of
from retinue.messages.actions import ActionKind
from retinue.messages.events import SignalSkipped
from retinue.packing import pack, unpack
from retinue.workflows.order import Rank
from retinue.workflows.run import Branch, Run, logger, value_of
from retinue.workflows.signals import keeper_of
from retinue.workflows.values import read, shown_type


async def wait(
    run: Run, branch: Branch, name: str, kind: Any, signal: str | None, seconds: float | None,
    acted: Acted | None,
) -> Any:  # fmt: skip
    """A sleep has no `signal`. A timeout stands in a retry, unless it is what ended the run."""
    method: ActionKind = "sleep" if signal is None else "wait"
    if acted is None or acted.state == "cancelled" or _is_freed(acted):
        await run.admit(name, branch)
        if acted is not None and acted.state == "cancelled":
            seconds = None if acted.until is None else max(0.0, acted.until - time.time())
        acted = run.start(name, method, "waiting", acted, signal=signal, until=time_in(seconds))
        start_timer(run, acted, seconds)
    if acted.is_open:
        acted = await run.turn.tracer.action(_wait(run, acted, kind, signal, seconds), name, method)
    if acted.error is None:
        return value_of(acted, kind)
    run.timeouts[name] = timeout = TimeoutError(unpack(acted.error).message)
    raise timeout


def _is_freed(acted: Acted) -> bool:
    return acted.is_kept and acted.error is not None and not acted.is_final


def time_in(seconds: float | None) -> float | None:
    return None if seconds is None or seconds >= CENTURY else time.time() + seconds


def start_timer(run: Run, acted: Acted, seconds: float | None) -> None:
    run.turn.journal.start_timer(acted.timer, None if acted.until is None else seconds)


async def _wait(
    run: Run, acted: Acted, kind: Any, signal: str | None, seconds: float | None
) -> Acted:
    job = run.turn.job
    deadline = trio.current_time() + (math.inf if seconds is None else seconds)
    try:
        while arrived := await next_arrival(run, acted, signal, deadline):
            assert signal is not None
            try:
                read(arrived.value, kind)
            except ValueError as error:
                cause = f"Its value is not of type {shown_type(kind)}: {text_of(error)}."
                logger.warning("The wait %r skipped the signal %r. %s", acted.name, signal, cause)
                job.emit(SignalSkipped(job.path, job.call_id, acted.name, signal, cause))
            else:
                return run.end(acted, "done", value=arrived.value)
    except BaseException:
        run.cancel(acted)
        raise
    if signal is None:
        return run.end(acted, "done")
    message = f"The signal {signal!r} did not come in time for the action {acted.name!r}."
    late = ActionError(message, action=acted.name, error_type="TimeoutError")
    return run.end(acted, "failed", error=pack(late), is_final=True)


async def next_arrival(
    run: Run, acted: Acted, signal: str | None, deadline: float
) -> Arrived | None:
    """Take a signal, unless the action's timer comes first. A store needs no `deadline`."""
    turn, keeper, woken = run.turn, keeper_of(run.turn.job), Signal()
    arrivals, timer = keeper.progress.arrived(), acted.timer

    def first() -> str | None:
        oldest = None if signal is None else arrivals.oldest(signal)
        come = [id for id in (oldest and oldest.id, timer) if id and id in arrivals.places]
        return min(come, key=arrivals.places.__getitem__, default=None)

    with ExitStack() as stack:
        stack.enter_context(run.timing())
        if signal is not None:
            stack.callback(arrivals.pass_on, signal)
        for key in filter(None, (signal, timer)):
            arrivals.watch(key, woken)
            stack.callback(arrivals.unwatch, key, woken)
        while True:
            if (id := first()) is not None:
                run.order.stir()  # Another wait may have an earlier one.
                await run.order.take_turns(Rank.ARRIVAL, arrivals.places[id])
                await run.check_running()
                if (id := first()) is not None:
                    break
            if signal is None:
                rest = turn.journal.resting(turn.job, woken)
            else:
                rest = turn.top_root.service(Requests).resting(turn, woken)
            with trio.move_on_at(math.inf if turn.journal.is_stored else deadline) as clock, rest:
                await woken.wait()
            if clock.cancelled_caught:
                keeper.arrive(Arrived(timer))
        if signal is None or id == timer:
            return None
        taken = arrivals.oldest(signal)
        keeper.commit(Consumed(signal))
        return taken
