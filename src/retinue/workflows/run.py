"""One pass of a workflow's function, and the rules that all of its actions share.

After a crash or a wait the function starts again, with a new `Run` over the same records.

- An action is found by its name. If it has ended, `outcome` gives what the record says, and it does
  that the first time too.
- Its start is stored before anything that the world could see (G7). Its end is only appended, so it
  shares a write with whatever comes next.
- Once the turn is aborted or suspended, no action starts, whatever the function has caught.
- The function may race actions and cancel the losers. So that the same one wins again, an action
  that was cancelled waits to be cancelled once more, and the others keep their `order`.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, NoReturn, TypeVar

import trio
from msgspec.structs import replace
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from retinue.actors.mailbox import CALLER, Caller, current_caller
from retinue.actors.supervision import beside_children
from retinue.actors.tasks import Signal
from retinue.actors.thread import HERE
from retinue.agents.actions import Acted
from retinue.agents.endings import note_action
from retinue.agents.turn import ActiveTurn
from retinue.errors import (
    ActionError,
    NotRunningError,
    RetinueError,
    fatal_in,
    leaves,
    text_of,
)
from retinue.messages.actions import ActionKind, ActionState
from retinue.messages.text import shorten
from retinue.packing import pack, unpack
from retinue.tools.type_names import type_named
from retinue.workflows.order import Order, Rank
from retinue.workflows.values import name_of_class, read, shown_type, written

logger = logging.getLogger("retinue.workflows")
"""For what an event tells of too, so that those who show the events can leave these out."""
T = TypeVar("T")

MAX_ACTIONS = 1_000_000
MAX_RUN_MIB = 160

_MAX_ERROR_CHARS = 10_000
_REPLAYS_PER_YIELD = 64  # A long replay must let leases be renewed.
_QUIET_SECONDS = 1.0
_GRACE_SECONDS = 10.0


class Branch:
    """The whole function or one map, which may have to wait for its calls before it fails."""

    def __init__(self, above: "Branch | None") -> None:
        self.lineage: tuple[Branch, ...] = (self, *(above.lineage if above else ()))
        self.is_halted = False
        self._calls = 0
        self._ended = Signal()

    @contextmanager
    def calling(self, is_idempotent: bool) -> Iterator[None]:
        """Marks a call. Unless it is idempotent, a cancel would leave it unknown for good."""
        waiting = () if is_idempotent else self.lineage
        for branch in waiting:
            branch._calls += 1
        try:
            yield
        finally:
            for branch in waiting:
                branch._calls -= 1
                branch._ended.notify()

    async def halt(self) -> None:
        """Start nothing more, and give such calls a little time to end."""
        self.is_halted = True
        with trio.move_on_after(_GRACE_SECONDS):
            while self._calls:
                await self._ended.wait()

    async def stay_if_halted(self) -> None:
        if any(branch.is_halted for branch in self.lineage):
            await trio.sleep_forever()


class Run:
    def __init__(self, turn: ActiveTurn) -> None:
        assert turn.progress.actions is not None
        self.turn = turn
        self.actions = turn.progress.actions
        self.has_ended = False
        self.was_stopped = False
        """Whether a budget has stopped an agent that it asked."""
        self.timeouts: dict[str, TimeoutError] = {}
        """What its waits have raised, by their names."""
        self._seen: set[str] = set()
        self._unclaimed = {acted.name: None for acted in self.actions.still_open()}
        self._timed = 0  # This many actions are under a trio timeout of the function's.
        self._began = trio.current_time()
        self._trying_again = Signal()
        self._scopes: set[trio.CancelScope] = set()
        self.order = Order()
        turn.job.shielded = self._scopes

    # Coming to an action

    async def act(
        self, prefix: str, name: str, kind: ActionKind, work: Callable[[Acted | None], Awaitable[T]]
    ) -> T:
        """Do `work` with what is on record under a name that the function has come to."""
        self._check_caller(name)
        await self.check_running()
        if name in self._seen:
            raise RetinueError(
                f"The action name {name!r} is used twice in this run. A resume finds each action "
                'by its name, so give each its own, such as f"page {n}" in a loop.',
                code="DUPLICATE_ACTION", details={"action": name},
            )  # fmt: skip
        self._seen.add(name)
        self._unclaimed.pop(name, None)
        self.order.enter(prefix, name)
        self._scopes.add(scope := trio.CancelScope())
        try:
            with scope:
                try:
                    value = await work(await self._find(name, kind))
                except Exception:
                    await self._cancel_beneath(name, kind)
                    await self._hand_over(name)
                    raise
                except trio.Cancelled:
                    if not self._is_aborted():
                        with trio.CancelScope(shield=True):
                            await self._cancel_beneath(name, kind)
                            await self._cancel_if_open(name)
                            await self._hand_over(name)  # A nursery ends with its last task.
                    raise
                await self._hand_over(name)
                return value
        finally:
            self._scopes.remove(scope)
            self.order.leave(prefix, name)
        raise await self._cancel()

    async def _find(self, name: str, kind: ActionKind) -> Acted | None:
        if (acted := self.actions.by_name.get(name)) is None:
            return None
        self.order.stir()
        if acted.state == "cancelled":
            await self._wait_to_be_cancelled(acted)
        elif acted.is_open and kind != "map":
            await self.order.take_turns(Rank.START)
        elif len(self._seen) % _REPLAYS_PER_YIELD == 0:
            await checkpoint()
        if acted.kind != kind:
            raise mismatch(
                name, f"It began as flow.{acted.kind}(), and is now flow.{kind}().",
                "Give the new action a name of its own",
            )  # fmt: skip
        return acted

    async def _cancel_beneath(self, name: str, kind: ActionKind) -> None:
        """A map may end before a resume has come to all that its items had under way."""
        for each in list(self._unclaimed) if kind == "map" else ():
            if each.startswith(f"{name}/") and each in self._unclaimed:
                del self._unclaimed[each]
                await self._cancel_if_open(each)

    async def _cancel_if_open(self, name: str) -> None:
        """End an action that was cancelled before it was taken up again, and all that it began."""
        if (acted := self.actions.by_name.get(name)) is not None and acted.is_open:
            await self.turn.journal.wind_up(self.turn.job, acted.id)
            self.cancel(self.actions.by_name[name])

    async def _hand_over(self, name: str) -> None:
        if (place := self.actions.places.get(name)) is not None:
            await self.order.take_turns(Rank.OUTCOME, place)
            await checkpoint_if_cancelled()
            self.order.stir()

    def _check_caller(self, name: str) -> None:
        caller, job = current_caller(), self.turn.job
        if self.has_ended or (caller and caller.job is job and caller.call_id is None):
            return
        if caller is None or job not in caller.job.lineage():
            raise NotRunningError(
                f"The action {name!r} was called by a task that its run does not wait for. Use a "
                "flow only in the workflow's function, and in nurseries or tasks that it starts."
            )
        ids = {caller.call_id, *(each.call_id for each in caller.job.lineage())}
        outer = next((a.name for a in self.actions.still_open() if a.id in ids), None)
        raise RetinueError(
            f"The action {name!r} was called inside the action {outer!r}. A resume does not enter "
            f"that again, so actions cannot nest. Move {name!r} to the workflow's function, or to "
            "a plain async function that it awaits.",
            code="NESTED_ACTION", details={"action": name},
        )  # fmt: skip

    async def check_running(self) -> None:
        """A cancel does not reach code in a shield, nor asyncio code that has had one already."""
        await checkpoint_if_cancelled()
        if self.has_ended or self._is_aborted():
            raise await self._cancel()

    def _is_aborted(self) -> bool:
        job = self.turn.job
        return job.aborted or (job.scope is not None and job.scope.cancel_called)

    async def _cancel(self) -> BaseException:
        """What an action raises once the run is over. An error would look like a failure."""
        await checkpoint()
        if HERE.guest is not None:
            from asyncio import CancelledError

            return CancelledError()
        if self.has_ended:
            return NotRunningError("The run has ended, so no action starts.")
        with trio.CancelScope() as scope:  # Only trio can make one.
            scope.cancel()
            try:
                await checkpoint()
            except trio.Cancelled as raised:
                cancel = raised
        return cancel

    async def _wait_to_be_cancelled(self, acted: Acted) -> None:
        """It goes on only if the rest of the replay is over, and whatever cancelled it has not.

        A timeout has begun anew with this pass. In a retry, the cause may also have been a failure.
        """
        with self.timing():
            if self.has_timeout():
                with trio.move_on_after(acted.lasted):
                    await (self._trying_again.wait() if acted.is_kept else trio.sleep_forever())
        await trio.sleep(_QUIET_SECONDS)
        await self.order.take_turns(Rank.START)

    # Timeouts of the function's own, which parking would forget

    @contextmanager
    def timing(self) -> Iterator[None]:
        scopes = (job.scope for job in self.turn.job.lineage() if job.scope)
        is_timed = trio.current_effective_deadline() < min(s.deadline for s in scopes)
        self._timed += is_timed
        try:
            with beside_children():
                yield
        finally:
            self._timed -= is_timed

    def has_timeout(self) -> bool:
        return self._timed > 0 or (HERE.guest is not None and HERE.guest.has_timer(self._is_ours))

    def must_stay(self) -> bool:
        """Parking would forget a timeout, or asyncio code that is on its way to an action."""
        guest = HERE.guest
        return self.has_timeout() or (guest is not None and guest.has_callback(self._is_ours))

    def _is_ours(self, variables: Context) -> bool:
        caller = variables.get(CALLER)
        return type(caller) is Caller and caller.job is self.turn.job

    # Starting and ending one

    async def admit(self, name: str, branch: Branch, rank: Rank = Rank.START) -> None:
        """Wait until something new may start."""
        if len(self.actions.by_name) >= MAX_ACTIONS and name not in self.actions.by_name:
            _refuse(name, f"has {MAX_ACTIONS:,} actions", "Split the work among several runs")
        if self.actions.size > MAX_RUN_MIB * 2**20:
            way_out = "Keep large results elsewhere and return links, or use several runs"
            _refuse(name, f"has stored {MAX_RUN_MIB} MiB of results", way_out)
        await self.order.take_turns(rank)
        await branch.stay_if_halted()
        await self.check_running()

    def start(
        self, name: str, kind: ActionKind, state: ActionState, earlier: Acted | None, **fields: Any
    ) -> Acted:
        """Begin an action, or a new try of it."""
        id = f"{self.turn.journal.stem(self.turn.job.id)}.{self.actions.records + 1}"
        if earlier is None:
            return self.note(Acted(name, kind, id, state, time.time(), **fields))
        if earlier.is_kept and earlier.state != "cancelled":
            self._trying_again.notify()
        attempts = earlier.attempts + (not earlier.never_ran)
        return self.note(Acted(name, kind, id, state, earlier.started_at, None, attempts, **fields))

    def note(self, acted: Acted) -> Acted:
        return note_action(self.turn, acted)

    def end(self, acted: Acted, state: ActionState, **fields: Any) -> Acted:
        fields |= {"is_kept": False, "is_raced": acted.name in self.order.raced}
        return self.note(replace(acted, state=state, ended_at=time.time(), **fields))

    def cancel(self, acted: Acted, **fields: Any) -> None:
        self.end(acted, "cancelled", lasted=trio.current_time() - self._began, **fields)

    def finish(self, acted: Acted, value: object, kind: Any, **fields: Any) -> Acted:
        """End an action with what it has returned, which is to be read as a `kind`."""
        try:
            text = written(value)
        except ValueError as error:
            lost = ActionError(
                f"The action {acted.name!r} ran, but its result cannot be stored: {error}. It will "
                "not run again, unless it is idempotent and you retry the run. Have it return JSON "
                "data or a Struct, and catch ActionError around it so that this run can go on.",
                action=acted.name, code="RESULT_NOT_STORED",
            )  # fmt: skip
            return self.end(acted, "failed", error=pack(lost), is_final=True)
        type_name = name_of_class(value, text) if kind is Any else None
        return self.end(acted, "done", error=None, value=text, type_name=type_name, **fields)


def outcome(acted: Acted, kind: Any) -> Any:
    """What an action that has ended gives or raises."""
    if acted.error is not None:
        raise unpack(acted.error)
    return value_of(acted, kind)


def value_of(acted: Acted, kind: Any) -> Any:
    if kind is Any and acted.type_name and (kind := type_named(acted.type_name)) is None:
        raise mismatch(
            acted.name, f"Its value is of the type {acted.type_name}, which this process lacks.",
            "Annotate its function with the type to read it as",
        )  # fmt: skip
    try:
        return read(acted.value or "null", kind)
    except ValueError as error:
        raise mismatch(
            acted.name, f"Its value is not of type {shown_type(kind)}: {text_of(error)}.",
            "Change that type so that it takes the value",
        ) from None  # fmt: skip


def mismatch(name: str, cause: str, way_out: str) -> RetinueError:
    """This is no `ActionError`, or a workflow would compensate for an action that has worked."""
    return RetinueError(
        f"What is stored of the action {name!r} does not fit today's code. {cause} {way_out}, "
        "and then retry the run. The action will not run again.",
        code="ACTION_MISMATCH", details={"action": name},
    )  # fmt: skip


def failure(name: str, error: Exception) -> RetinueError:
    """What the function sees of an exception in an action. A fatal error stays one."""
    if (fatal := fatal_in(error)) is not None:
        return fatal
    found = leaves(error)
    cause = found[0] if len(found) == 1 else error
    kind, text = type(cause).__name__, shorten(text_of(cause), _MAX_ERROR_CHARS)
    message = f"The action {name!r} failed with {kind}: {text}".removesuffix(": ")
    return ActionError(message, action=name, error_type=kind, cause=cause)


def unknown(name: str, why: str, error_type: str | None = None) -> ActionError:
    return ActionError(
        f"The action {name!r} {why}, so its outcome is unknown: it may have taken effect. It was "
        "not run again. Catch ActionError to look the outcome up, or give it idempotent=True if a "
        "second call does no harm.",
        action=name, error_type=error_type, code="OUTCOME_UNKNOWN",
    )  # fmt: skip


def _refuse(name: str, fact: str, way_out: str) -> NoReturn:
    raise RetinueError(
        f"The action {name!r} was not started, because this run {fact}, which is the limit. "
        f"{way_out}.",
        code="ACTION_LIMIT", details={"action": name},
    )  # fmt: skip
