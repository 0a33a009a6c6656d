"""The side of a process that runs hosted turns: it claims them, and gives them back."""

import math

import trio
from trio.lowlevel import enable_ki_protection

from retinue.actors.cell import Cell
from retinue.actors.root import GRACE, Root
from retinue.actors.signal import Signal
from retinue.durable.residents import Kind, Residents
from retinue.durable.room import Outage, Room
from retinue.durable.runner import Runner
from retinue.durable.tracker import Tracker
from retinue.durable.writer import fail_unwritten
from retinue.errors import RetinueError
from retinue.stores.ops import Claim, Claimed
from retinue.stores.store import Link

_CLAIMS_AT_ONCE = 128
_POLL_SECONDS = 0.5  # a lease that runs out sends no notice


class Worker:
    def __init__(self, root: Root, link: Link, tracker: Tracker) -> None:
        self.root = root
        self.link = link
        self.tracker = tracker
        self.residents = Residents(link)
        self.kinds: dict[str, Kind] = {}
        self.room = Room()
        self.outages: dict[str, Outage] = {}  # by kind
        self._runners: dict[str, Runner] = {}
        self._closing = False
        self._claiming = False  # a claim is on its way, and may bring turns
        self._told: set[str | None] = set()  # what `read_controls` was given meanwhile
        self._nudged = False
        self._changed = Signal()

    def host(self, kind: Kind) -> None:
        if not self.kinds:
            self.root.start_shared(self._claim_turns)
            if self.link.store.durable:
                self.root.start_shared(self._keep_house)
        self.kinds[kind.name], self.outages[kind.name] = kind, Outage()
        self.nudge()

    def cell_of(self, agent: str) -> Cell | None:
        runner = self._runners.get(agent)
        return runner.job.cell if runner and runner.job else None

    def nudge(self) -> None:
        """There may be a turn to claim, or room for one."""
        self._nudged = True
        self._changed.notify()

    def reconsider(self, runner: Runner) -> None:
        """Count a turn as a suspect at work or not, as it now is."""
        if self._runners.get(runner.lease.agent) is runner:
            has_changed = self.room.suspect(runner, runner.is_suspect and not runner.journal.parked)
            if has_changed or runner.journal.detached:
                self.nudge()

    async def admit(self, runner: Runner) -> None:
        """Hold a suspect back until it would run alone. Nothing is claimed meanwhile."""
        while self.room.suspects(runner) and not runner.journal.detached:
            if not self._claiming and self.room.admit(runner):
                return
            await self._changed.wait()

    @enable_ki_protection
    async def _claim_turns(self) -> None:
        pause = _POLL_SECONDS if self.link.store.durable else math.inf
        while True:
            self._nudged = False
            began = trio.current_time()
            for kind in list(self.kinds.values()):
                await self._find_work(kind)
            probes = [each.next_probe_at for each in self.outages.values() if each.is_on]
            wake_at = min([trio.current_time() + pause, *(at for at in probes if at > began)])
            with trio.move_on_at(wake_at):
                while not self._nudged:
                    await self._changed.wait()

    async def _find_work(self, kind: Kind) -> None:
        outage = self.outages[kind.name]
        for queue in kind.queues:
            if count := self._room_for(kind):
                await self._claim(kind, queue, count)
        if outage.held and self._room_for(kind):
            outage.probe_with(next(iter(outage.held)))

    def _room_for(self, kind: Kind) -> int:
        if not self.root.open or self._closing or self.root.has_failed:
            return 0
        outage, most = self.outages[kind.name], _CLAIMS_AT_ONCE
        if outage.is_on:
            most = int(outage.next_probe_at <= trio.current_time())
        return min(self.room.free_for(kind), most)

    async def _claim(self, kind: Kind, queue: str, count: int) -> None:
        self._claiming = True
        try:
            call = self.link.submit(Claim(queue, count))
            for claimed in await call.get():
                self._start(kind, claimed, call.sent_at)
                self.nudge()  # so that the rest are claimed next
        except RetinueError as error:
            if error.code != "STORE_UNAVAILABLE":
                self.root.fail(error)
        finally:
            self._claiming = False
            while self._told:  # news of a control can overtake the claim of its turn
                self.read_controls(self._told.pop())
            self._changed.notify()

    def _start(self, kind: Kind, claimed: Claimed, leased_at: float) -> None:
        try:
            runner = Runner(self, kind, claimed, leased_at)
        except RetinueError as error:
            fail_unwritten(self.link, claimed.lease, error)
            return
        earlier = self._runners.get(claimed.lease.agent)
        self._runners[claimed.lease.agent] = runner
        self.room.take_slot(runner)
        self.reconsider(runner)
        if (outage := self.outages[kind.name]).is_on:
            outage.probe_with(runner)
        if self._closing:
            runner.journal.draining = True
            runner.suspend()
        self.root.nursery.start_soon(self._run, runner, earlier, name=claimed.lease.agent)

    @enable_ki_protection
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
            self.room.leave(runner)
            self.room.suspect(runner, False)
            self.outages[runner.kind.name].forget(runner)
            self.nudge()

    @enable_ki_protection
    async def _keep_house(self) -> None:
        while True:
            await trio.sleep(min(self.link.store.timing.lease / 10, 1.0))
            self.residents.evict_idle()
            for runner in list(self._runners.values()):
                runner.tenure.tend()

    def read_controls(self, agent: str | None) -> None:
        """Those of one agent's turn, or of all."""
        if self._claiming:
            self._told.add(agent)
        for name in list(self._runners) if agent is None else [agent]:
            if runner := self._runners.get(name):
                runner.tenure.renew()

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
