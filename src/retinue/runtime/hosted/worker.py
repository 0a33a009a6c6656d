"""The side of a process that runs hosted turns: it claims them and keeps their leases."""

import math
from functools import partial

import trio

from retinue.actors.cell import Cell
from retinue.actors.root import GRACE, Root
from retinue.actors.signal import Signal
from retinue.errors import RetinueError
from retinue.runtime.hosted.residents import Kind, Residents
from retinue.runtime.hosted.runner import Runner
from retinue.runtime.hosted.tracker import Tracker
from retinue.runtime.hosted.writer import fail_unwritten
from retinue.stores.link import Call, Link
from retinue.stores.ops import Claim, Claimed, Control, Renew

_CLAIMS_AT_ONCE = 128
_POLL_SECONDS = 0.5  # a lease that runs out sends no notice


class Worker:
    def __init__(self, root: Root, link: Link, tracker: Tracker) -> None:
        self.root = root
        self.link = link
        self.tracker = tracker
        self.residents = Residents(link)
        self.kinds: dict[str, Kind] = {}
        self._runners: dict[str, Runner] = {}
        # A turn that waits for a person or an address takes no room, or waits could deadlock.
        self._busy: dict[str, set[Runner]] = {}
        self._suspects: set[Runner] = set()
        self._admitted: Runner | None = None
        self._renewing: set[Runner] = set()
        self._closing = self._claiming = self._nudged = False
        self._changed = Signal()

    def host(self, kind: Kind) -> None:
        if not self.kinds:
            self.root.nursery.start_soon(self._claim_turns)
            if self.link.store.durable:
                self.root.nursery.start_soon(self._keep_leases)
        self.kinds[kind.name], self._busy[kind.name] = kind, set()
        self.nudge()

    def cell_of(self, agent: str) -> Cell | None:
        runner = self._runners.get(agent)
        return runner.job.cell if runner and runner.job else None

    def nudge(self) -> None:
        """There may be a turn to claim, or room for one."""
        self._nudged = True
        self._changed.notify()

    def reconsider(self, runner: Runner) -> None:
        """Count a turn as busy or not, as it now is."""
        if self._runners.get(runner.lease.agent) is not runner:
            return
        busy, works = self._busy[runner.kind.name], not runner.journal.parked
        state = (works, works and runner.is_suspect)
        if state != (runner in busy, runner in self._suspects) or runner.journal.detached:
            (busy.add if works else busy.discard)(runner)
            (self._suspects.add if state[1] else self._suspects.discard)(runner)
            self.nudge()

    async def admit(self, runner: Runner) -> None:
        """Hold a suspect back until nothing else is at work. Nothing is claimed meanwhile."""
        while runner in self._suspects and not runner.journal.detached:
            at_work = sum(map(len, self._busy.values())) - len(self._suspects)
            if not (at_work or self._claiming or self._admitted in self._suspects):
                self._admitted = runner
                return
            await self._changed.wait()

    async def _claim_turns(self) -> None:
        pause = _POLL_SECONDS if self.link.store.durable else math.inf
        while True:
            self._nudged = False
            for kind in list(self.kinds.values()):
                await self._claim(kind)
            if not self._nudged:
                with trio.move_on_after(pause):
                    while not self._nudged:
                        await self._changed.wait()

    async def _claim(self, kind: Kind) -> None:
        room = min(kind.max_running - len(self._busy[kind.name]), _CLAIMS_AT_ONCE)
        is_open = self.root.open and not (self._closing or self.root.has_failed)
        if room < 1 or self._suspects or not is_open:
            return
        now, self._claiming = trio.current_time(), True
        try:
            claims = await self.link.do(Claim(kind.name, room))
            for claimed in claims:
                self._start(kind, claimed, now)
            self._nudged |= len(claims) == room
        except RetinueError as error:
            if error.code != "STORE_UNAVAILABLE":
                self.root.fail(error)
        finally:
            self._claiming = False
            self._changed.notify()

    def _start(self, kind: Kind, claimed: Claimed, leased_at: float) -> None:
        try:
            runner = Runner(self, kind, claimed, leased_at)
        except RetinueError as error:
            fail_unwritten(self.link, claimed.lease, error)
            return
        earlier = self._runners.get(claimed.lease.agent)
        self._runners[claimed.lease.agent] = runner
        self.reconsider(runner)
        if self._closing:
            runner.suspend()
        self.root.nursery.start_soon(self._run, runner, earlier, name=claimed.lease.agent)

    async def _run(self, runner: Runner, earlier: Runner | None) -> None:
        try:
            if earlier is not None:  # it has just settled, or it lost its lease to us
                earlier.suspend()
                while not earlier.has_ended:
                    await self._changed.wait()
            await runner.run()
        finally:
            runner.has_ended = True
            if self._runners.get(runner.lease.agent) is runner:
                del self._runners[runner.lease.agent]
            self._busy[runner.kind.name].discard(runner)
            self._suspects.discard(runner)
            self.nudge()

    async def _keep_leases(self) -> None:
        lease = self.link.store.timing.lease
        while True:
            await trio.sleep(min(lease / 10, 1.0))
            self.residents.evict_idle()
            for runner in list(self._runners.values()):
                age = trio.current_time() - runner.renewed_at
                if age > 0.8 * lease:
                    runner.suspend()
                if age > 0.2 * lease and runner not in self._renewing:
                    self._renew(runner)

    def read_controls(self, agent: str | None) -> None:
        """Those of one agent's turn, or of all."""
        for name in list(self._runners) if agent is None else [agent]:
            if runner := self._runners.get(name):
                self._renew(runner)

    def _renew(self, runner: Runner) -> None:
        self._renewing.add(runner)
        self.link.submit(Renew(runner.lease), partial(self._renewed, runner, trio.current_time()))

    def _renewed(self, runner: Runner, asked_at: float, call: Call[list[Control] | None]) -> None:
        self._renewing.discard(runner)
        if call.error is None and call.answer is None:
            runner.suspend()
        elif call.answer is not None:
            runner.renewed_at = asked_at
            runner.controls.add(call.answer)

    async def suspend_all(self, drain_timeout: float) -> None:
        """Start nothing new, let what is running finish in time, and give every turn back."""
        self._closing = True
        for runner in self._runners.values():
            runner.journal.draining = True
        try:
            with trio.move_on_after(drain_timeout):
                while self._runners:
                    for runner in list(self._runners.values()):
                        if runner.only_waits:
                            runner.suspend()
                    await trio.sleep(0.01)
        finally:
            for runner in list(self._runners.values()):
                runner.suspend()
            with trio.CancelScope(shield=True, relative_deadline=GRACE):
                await self.wait_until_idle()

    async def wait_until_idle(self) -> None:
        while self._runners or self._claiming:
            await self._changed.wait()
