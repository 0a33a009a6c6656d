"""Plays a program: its senders, the people who signal and approve, and its troubles."""

from collections import defaultdict
from contextlib import nullcontext, suppress
from functools import partial
from itertools import count
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import anyio

from retinue import ActionFinished, Budget
from retinue.actors.guest import Guest
from retinue.stores import ops
from retinue.supervisor import hosting_of
from tests.guarantees.waiting.site import Site, unix_time, virtual_store
from tests.guarantees.workflows import plans as p
from tests.guarantees.workflows.audit import audit
from tests.guarantees.workflows.ledger import Given, Ledger
from tests.guarantees.workflows.workers import Code

_HELP_SECONDS = 7  # This often, whatever waits for a person gets its answer.
_PATIENCE = 1500


class Play:
    """`url` is a store, `None` for hosted workflows in memory, or "spawned".

    `death` is the number of a write, and whether its worker dies "before" or "after" it.
    """

    def __init__(self, program, url, unit=1, death=None):
        self.program, self.unit, self.is_spawned = program, unit, url == "spawned"
        self.nodes = {node.n: node for node in program.nodes()}
        self.ledger = Ledger()
        self.site = Site(
            None if self.is_spawned else url, program.seed, unit, self._host, self._on_event
        )
        self.handles = defaultdict(list)  # By address: its send, and then any retries.
        self.writes, self.processes = 0, []
        self._death, self._spawned = death, {}
        self._values, self._signalling = count(1), defaultdict(anyio.Lock)

    async def run(self):
        self._has_died = anyio.Event()
        async with self.site.opened() as self.s:
            with anyio.fail_after(_PATIENCE * self.unit):
                async with anyio.create_task_group() as people:
                    people.start_soon(self._help)
                    people.start_soon(self._bury)
                    async with anyio.create_task_group() as users:
                        for send in self.program.sends:
                            await users.start(self._send, send)
                        for trouble in self.program.troubles:
                            users.start_soon(self._make, trouble)
                    self._death = None
                    await audit(self)
                    people.cancel_scope.cancel()

    def target(self, id, s=None):
        return self._spawned[id] if self.is_spawned else (s or self.s).address("flow", id)

    async def _send(self, send, task_status):
        name = None if self.is_spawned else f"budget-{send.id}"
        budget = Budget(requests=send.requests or 10_000, name=None if send.requests else name)
        handle = self.target(send.id).send([send.body.n, send.id, send.id], budget=budget)
        self.ledger.running[send.id] = handle.id
        self.handles[send.id].append(handle)
        task_status.started()
        for _ in range(2):
            with suppress(Exception):
                await handle.result()
            if self.is_spawned or handle.state != "failed":
                return
            await anyio.sleep(0.5 * self.unit)
            try:
                self.handles[send.id].append(handle := await self.s.retry(handle.id))
            except Exception as error:
                assert (error.code, len(self.program.sends)) == ("CONFLICT", 2)
                return
        with suppress(Exception):
            await handle.result()

    async def _make(self, trouble):
        await self.site.until(trouble.when)
        id = self.program.sends[-trouble.target].id
        signal = p.SIGNALS[next(self._values) % 2]
        match trouble.what:
            case "signal" | "twice":
                await self._signal(id, signal, trouble.what == "twice")
            case "wrong":
                await self.target(id).signal(signal, "no number")
            case "cancel":
                self.handles[id][-1].cancel()
            case "clear":
                cleared = self.target(id).clear()
                if not self.is_spawned:
                    await cleared
            case fault:
                await self.site.suffer(fault, trouble.target)

    async def _signal(self, id, signal, is_repeated=False):
        async with self._signalling[id]:
            value, run = next(self._values), self.ledger.running[id]
            give = partial(self.target(id).signal, signal, value, key=str(value))
            if not await give():
                return
            self.ledger.given[id, signal].append(Given(value, run, anyio.current_time()))
        if is_repeated:
            await anyio.sleep(value % 3 * 2 * self.unit)
            await give()

    async def _help(self):
        """A run that has a signal and does not wake for it gets no other, and so never ends."""
        ledger = self.ledger
        while True:
            await anyio.sleep(_HELP_SECONDS * self.unit)
            for request in await self.s.approvals():
                await self.s.decide(request.id, True)
            for id, signal in sorted({each for each in ledger.wanted.values() if each[1]}):
                given = ledger.given[id, signal]
                if all(g.value in ledger.taken for g in given if g.run == ledger.running[id]):
                    await self._signal(id, signal)

    def _on_event(self, event):
        if isinstance(event, ActionFinished) and event.action.kind == "wait":
            self.ledger.taken.add(event.action.result)

    def _host(self, s, process):
        process.has_lost_writes |= self.unit != 1  # On the real clock, a lease may lapse.
        code = Code(self, s, process, len(self.processes) // 2)
        self.processes.append(process)
        if self.is_spawned:
            self._spawned = {
                send.id: s.spawn(code.workflow(send.id)) for send in self.program.sends
            }
            return
        s.host("flow", code.workflow)
        s.host("agent", code.agent)
        store = hosting_of(s).link.store
        execute = store.execute

        async def execute_or_die(number, batch):
            first = self.writes
            self.writes += sum(isinstance(op, ops.Write) for op in batch)
            mine = range(first, self.writes)
            self._perhaps_kill(process, mine, "before")
            answers = await execute(number, batch)
            self._perhaps_kill(process, mine, "after")
            return answers

        store.execute = execute_or_die

    def _perhaps_kill(self, process, writes, when):
        if self._death and self._death[0] in writes and self._death[1] == when:
            process.is_dead, self._victim = True, process
            self._has_died.set()

    async def _bury(self):
        await self._has_died.wait()
        self.site.kill(self._victim)


def run(program, host, place, death=None):
    """Play on a virtual clock. `place` is "spawned", "memory" or "store"."""
    with (
        virtual_store() if place == "store" else nullcontext() as url,
        patch("retinue.durable.parking._MOST_RESTING", 50 if program.seed % 4 else 0),
        patch("retinue.workflows.waits.time", SimpleNamespace(time=unix_time)),
        patch.object(Guest, "has_timer", lambda guest, is_ours: guest.loop.has_timer(is_ours)),
        patch("retinue.workflows.calls._jitter", Random(program.seed)),
    ):
        play = Play(program, place if place == "spawned" else url, death=death)
        try:
            hang = host(program.seed).run(play.run, bool, bool)
            assert not hang, hang
        except BaseException as error:
            error.add_note(f"with the death {death} in {program}")
            raise
    return play
