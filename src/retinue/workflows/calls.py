"""The actions that do something: the call of a function, and a turn of an agent.

While one is at work it is a call of the run's turn, as a tool's is. So what it asks is its child,
and a resume finds that again.
"""

import inspect
import logging
import math
import random
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import trio
from msgspec.structs import replace

from retinue.actors import user_code, wrong_loops
from retinue.actors.mailbox import CALLER
from retinue.actors.supervision import beside_children
from retinue.agents.actions import Acted, Left, left_by_send
from retinue.agents.base import BaseAgent, fresh_copy, going_on, left_by
from retinue.agents.delegation import Addressee, Asking, Untraceable, ask_as_action, ask_subagent
from retinue.agents.sends import Err, Ok, Result, Send
from retinue.errors import ActionError, RetinueError
from retinue.messages.failures import ParseFailure
from retinue.messages.secrets import redact
from retinue.messages.text import to_json
from retinue.packing import pack, storable_failure
from retinue.tools.context import RunningCall
from retinue.tools.function import code_of, needs_asyncio
from retinue.workflows.order import Rank
from retinue.workflows.run import Branch, Run, failure, logger, outcome, unknown
from retinue.workflows.values import read, usable_annotation
from retinue.workflows.waits import next_arrival, start_timer, time_in

T = TypeVar("T")

_LONGEST_BACKOFF_SECONDS = 3600
_jitter = random.Random()

_ONCE, _IDEMPOTENT = "action", "idempotent action"


async def _as_call(run: Run, acted: Acted, work: Callable[[RunningCall], Awaitable[T]]) -> T:
    call = RunningCall(run.turn.job, acted.id)
    token = CALLER.set(call)
    try:
        return await work(call)
    except BaseExceptionGroup as group:
        # What a clean-up raises beside a cancel is no failure of the action.
        raise (group.split(Exception)[1] or group) from None
    finally:
        CALLER.reset(token)
        if call.children:
            await call.end_children()


# flow.run


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    idempotent: bool
    retries: int
    timeout: float | None


class _TimedOut(Exception):
    pass


async def call(run: Run, branch: Branch, given: Call, acted: Acted | None) -> Any:
    kind = usable_annotation(given.function, "return")
    if acted is not None and _was_cut_short(acted, given):
        await run.turn.journal.wind_up(run.turn.job, acted.id)
        why = (
            "was cancelled"
            if acted.state == "cancelled"
            else "was cut short by a crash or a deploy"
        )
        acted = run.end(acted, "unknown", error=pack(unknown(given.name, why)), is_final=True)
    if acted is None or _is_due(acted, given.idempotent):
        work = _attempts(run, branch, given, acted, kind)
        acted = await run.turn.tracer.action(work, given.name, "run")
    return outcome(acted, kind)


def _was_cut_short(acted: Acted, given: Call) -> bool:
    """Today's code cannot free a call that was started as one to run once, except for a retry."""
    may_repeat = given.idempotent and (acted.rerun == _IDEMPOTENT or acted.is_kept)
    return (acted.is_open or acted.state == "cancelled") and not (acted.never_ran or may_repeat)


def _is_due(acted: Acted, idempotent: bool) -> bool:
    if acted.is_open or acted.state == "cancelled":
        return True
    return acted.is_kept and acted.state != "done" and (idempotent or not acted.is_final)


async def _attempts(run: Run, branch: Branch, given: Call, acted: Acted | None, kind: Any) -> Acted:
    pause = 0.0
    while True:
        if acted is not None and acted.state == "waiting":
            try:
                await next_arrival(run, acted, None, trio.current_time() + pause)
            except BaseException:
                run.cancel(acted)
                raise
        await run.turn.journal.proceed()
        await run.admit(given.name, branch, Rank.CALL)
        acted = await _attempt(run, branch, given, acted, kind)
        if not acted.is_open:
            return acted
        pause = min(2.0 ** min(acted.failures - 1, 20), _LONGEST_BACKOFF_SECONDS)
        pause *= _jitter.uniform(0.75, 1)
        acted = run.note(replace(acted, state="waiting", until=time_in(pause)))
        start_timer(run, acted, pause)


async def _attempt(
    run: Run, branch: Branch, given: Call, earlier: Acted | None, kind: Any
) -> Acted:
    """The action as it has ended, or else with one more failure, which is not yet on record."""
    name, journal, has_entered = given.name, run.turn.journal, False
    rerun = _IDEMPOTENT if given.idempotent else _ONCE
    if earlier is not None and earlier.state == "running":  # It finds again what it had asked.
        attempts = earlier.attempts + (not earlier.never_ran)
        acted = run.note(replace(earlier, attempts=attempts, rerun=rerun, never_ran=False))
    else:
        failures = earlier.failures if earlier and not earlier.is_kept else 0
        acted = run.start(name, "run", "running", earlier, rerun=rerun, failures=failures)
    try:
        with branch.calling(given.idempotent), beside_children():
            await (journal.sync() if journal.is_stored else trio.lowlevel.checkpoint())
            has_entered = True
            value = await _as_call(run, acted, lambda _: _invoke(given))
    except Exception as raised:
        error = _error_for(given, raised)
        await journal.wind_up(run.turn.job, acted.id)
        acted = replace(acted, error=pack(error))
        if acted.failures < given.retries and isinstance(error, ActionError):
            return replace(acted, failures=acted.failures + 1)
        is_unknown = error.code == "OUTCOME_UNKNOWN"
        return run.end(acted, "unknown" if is_unknown else "failed", is_final=is_unknown)
    except BaseException:
        never_ran = not has_entered and (
            earlier is None or earlier.never_ran or not given.idempotent
        )
        if not journal.is_suspended:
            run.cancel(acted, never_ran=never_ran)
        elif never_ran:
            run.turn.commit(replace(acted, never_ran=True))
        raise
    return run.finish(acted, value, kind)


async def _invoke(given: Call) -> Any:
    """A sync function runs in a thread, as a tool does. It may turn out to hide an async one."""
    start, seconds = partial(given.function, *given.arguments), given.timeout or math.inf
    if needs_asyncio(given.function):
        from retinue.tools.asyncio_loop import run_on_asyncio

        start = partial(run_on_asyncio, start)
    elif not inspect.iscoroutinefunction(code_of(given.function)):
        try:
            value = await user_code.call_in_thread(start, seconds)
        except user_code.ThreadAbandoned:
            raise _TimedOut from None
        if not inspect.isawaitable(value):
            return value
        start = partial(_same, value)
    elif wrong_loops.has_misplaced:
        wrong_loops.refuse_if_misplaced(given.function)
    if given.timeout is None:
        return await user_code.call(start)
    with trio.move_on_after(seconds):
        return await user_code.call(start)
    raise _TimedOut


def _same(value: T) -> T:
    return value


def _log_failure(name: str, raised: Exception) -> None:
    """A client's exception may quote its key, and then the log gets only its redacted text."""
    if not logger.isEnabledFor(logging.WARNING):
        return
    text = "".join(traceback.format_exception(raised))
    if (safe := redact(text)) == text:
        logger.warning("The action %r failed", name, exc_info=raised)
    else:
        logger.warning("The action %r failed\n%s", name, safe)


def _error_for(given: Call, raised: Exception) -> RetinueError:
    if not isinstance(raised, _TimedOut):
        _log_failure(given.name, raised)
        return failure(given.name, raised)
    why = f"passed its timeout of {given.timeout:g} seconds"
    if given.idempotent:
        return failure(given.name, TimeoutError(f"It {why}."))
    return unknown(given.name, why, "TimeoutError")


# flow.ask


async def ask(
    run: Run, branch: Branch, name: str, target: BaseAgent | Addressee, send: Send, key: str | None,
    acted: Acted | None,
) -> Result[Any]:  # fmt: skip
    journal = run.turn.journal
    kind = str if send.wants_text else (send.output and send.output.kind) or Any
    rerun = f"address {target.kind}" if isinstance(target, Addressee) else "subagent"
    if acted is not None and acted.is_open and acted.rerun != rerun:
        await journal.wind_up(run.turn.job, acted.id)
        message = (
            f"The action {name!r} was under way when a deploy gave it another kind of target, so "
            "it was aborted and its outcome is unknown. Give the new action a name of its own."
        )
        acted = _end_as_unknown(run, acted, message)
    if acted is None or _is_due(acted, False):
        if acted is None or not acted.is_open:
            await run.admit(name, branch, Rank.CALL)
            left = acted.left if acted and acted.rerun == rerun else None
            to = target.id if isinstance(target, Addressee) else None
            acted = run.start(name, "ask", "running", acted, rerun=rerun, to=to, left=left)
        work = _take_turn(run, acted, target, send, key, kind)
        acted = await run.turn.tracer.action(work, name, "ask")
    if acted.answer is None:
        return outcome(acted, kind)  # type: ignore[no-any-return]
    result: Result[Any] = read(acted.answer, Ok[None] | Err)
    if isinstance(ending := result if result.ok else result.error, Ok | ParseFailure):
        run.was_stopped |= ending.stopped == "budget"
    return replace(result, response=outcome(acted, kind)) if result.ok else result


def _end_as_unknown(run: Run, acted: Acted, message: str) -> Acted:
    error = ActionError(message, action=acted.name, code="OUTCOME_UNKNOWN")
    return run.end(acted, "unknown", error=pack(error), is_final=True)


async def _take_turn(
    run: Run, acted: Acted, target: BaseAgent | Addressee, send: Send, key: str | None, kind: Any
) -> Acted:
    turn, earlier = run.turn, acted.left
    child = fresh_copy(target) if isinstance(target, BaseAgent) else None
    asking = Asking(acted.to or "", send, key, earlier.sends if earlier else ())

    async def work(call: RunningCall) -> Any:
        if isinstance(target, Addressee):
            await turn.journal.sync()
            return await ask_as_action(target, asking)
        assert child is not None
        own = replace(send, journal=turn.journal)
        return await ask_subagent(
            turn, call, child, going_on(child, own, earlier) if earlier else own
        )

    def left() -> Left | None:
        recorded = run.actions.by_name[acted.name].left  # It is new if the turn was not rejoined.
        if child is not None:
            return left_by(child, recorded)
        return left_by_send(asking.sent, recorded) if asking.sent else recorded

    try:
        with run.timing():
            result: Result[Any] = await _as_call(run, acted, work)
    except Untraceable:
        message = (
            f"The store no longer has what the action {acted.name!r} had done at its address, so "
            "its outcome is unknown and it was not run again. Catch ActionError to look the "
            "outcome up, or give the action a new name to start it over."
        )
        return _end_as_unknown(run, acted, message)
    except BaseException as error:
        await turn.journal.wind_up(turn.job, acted.id)
        if isinstance(error, Exception):
            return run.end(acted, "failed", error=pack(failure(acted.name, error)), left=left())
        run.cancel(acted, left=left())
        raise
    if result.ok:
        answer = to_json(replace(result, response=None))
        return run.finish(acted, result.response, kind, answer=answer, left=None)
    answer = to_json(replace(result, error=storable_failure(result.error)))
    told = ActionError(
        result.error.message, action=acted.name, error_type=type(result.error).__name__
    )
    return run.end(acted, "failed", answer=answer, error=pack(told), left=left())
