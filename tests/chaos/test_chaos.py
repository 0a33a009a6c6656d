"""G7 while workers are killed, paused and shut down, and the server is restarted.

`RETINUE_CHAOS=full pytest -s tests/chaos/test_chaos.py` runs the full size and prints its counts.
`RETINUE_CHAOS_SEED` picks the order of messages, faults and victims; timing is still the machine's.
"""

import os
import random
import signal
from collections import Counter, defaultdict, namedtuple

import trio

from retinue import Supervisor
from tests.chaos.audit import audit
from tests.chaos.fleet import fleet_of
from tests.chaos.log import until
from tests.chaos.waiting import Races
from tests.support.needs import posix_only

pytestmark = posix_only("forks and signals")

Size = namedtuple("Size", "conversations messages kills shutdowns pauses restarts seconds")
SIZES = {"short": Size(40, 160, 5, 1, 1, 1, 300), "full": Size(200, 2000, 50, 10, 6, 2, 1800)}
SIZE = SIZES[os.environ.get("RETINUE_CHAOS", "short")]
SEED = int(os.environ.get("RETINUE_CHAOS_SEED", "1"))

LEASE = 2


class Chaos:
    def __init__(self, s, fleet, log, server):
        self.s, self.fleet, self.log, self.server = s, fleet, log, server
        self.random = random.Random(SEED)
        self.sent = defaultdict(dict)  # each conversation's handles, by input, in order
        self.counts = Counter()
        self.paused = set()
        self._next = []

    def send(self, count):
        """In pairs, so that inboxes have an order to keep."""
        for _ in range(0, count, 2):
            everyone = range(SIZE.conversations)
            self._next = self._next or self.random.sample(everyone, len(everyone))
            id = str(self._next.pop())
            for _ in range(2):
                turn = f"{id}.{len(self.sent[id])}"
                self.sent[id][turn] = self.s.address("shop", id).send(turn, key=turn)

    async def freeze_a_busy_worker(self):
        """One that is inside the tools of two turns, so that no turn dies while it runs alone."""
        while True:
            with trio.move_on_after(2 * LEASE):
                while True:
                    await trio.sleep(self.random.uniform(0, 0.06))
                    for worker in self.random.sample(list(self.fleet.workers.values()), 3):
                        if self.freeze_if_busy(worker):
                            return worker
            self.send(10)  # the work ran out first

    def freeze_if_busy(self, worker):
        if len(self.log.in_flight(worker.pid)) < 2:
            return False
        os.kill(worker.pid, signal.SIGSTOP)
        if len(self.log.in_flight(worker.pid)) >= 2:
            return True
        os.kill(worker.pid, signal.SIGCONT)
        return False

    async def kill(self, worker):
        worker.kill()
        await until(lambda: not worker.is_alive())
        self.counts["turns killed inside a tool"] += len(self.log.in_flight(worker.pid))

    async def shutdown(self, worker):
        worker.terminate()
        os.kill(worker.pid, signal.SIGCONT)
        await until(lambda: not worker.is_alive())
        assert (worker.exitcode, self.log.in_flight(worker.pid)) == (0, set())

    async def pause(self, worker):
        """Until another worker has taken over one of its turns."""
        self.paused.add(worker.pid)
        turns, since = self.log.in_flight(worker.pid), len(self.log.lines("request"))
        await until(lambda: turns & {line.turn for line in self.log.lines("request")[since:]})
        os.kill(worker.pid, signal.SIGCONT)

    async def restart(self, worker):
        self.server.kill()
        os.kill(worker.pid, signal.SIGCONT)
        self.send(10)  # these wait in the sender
        await trio.sleep(self.random.uniform(0, 1.5 * LEASE))
        await trio.to_thread.run_sync(self.server.start)

    async def run(self, races):
        faults = [self.kill] * SIZE.kills + [self.shutdown] * SIZE.shutdowns
        if self.server:
            faults += [self.pause] * SIZE.pauses + [self.restart] * SIZE.restarts
        self.random.shuffle(faults)
        for fault in faults:
            await self.fleet.ready()
            self.send(-(-SIZE.messages // len(faults)))
            races.start(-(-SIZE.conversations // len(faults)))
            await fault(await self.freeze_a_busy_worker())
            self.counts[f"{fault.__name__}s"] += 1


async def test_nothing_is_lost_repeated_or_reordered(url, server, log):
    url += f"&lease={LEASE}&patience={SIZE.seconds}"
    with trio.fail_after(SIZE.seconds):
        async with fleet_of(url, log, *["shop"] * 3) as fleet, Supervisor(store=url) as s:
            chaos = Chaos(s, fleet, log, server)
            async with trio.open_nursery() as nursery:
                await chaos.run(races := Races(s, log, nursery, SEED))
            counts = await audit(s, chaos.sent, log, chaos.paused)
            assert await s.waiting() == await s.approvals() == []
    print(dict(chaos.counts), dict(counts), dict(races.winners))
    assert counts["conversations"] == SIZE.conversations and counts["messages"] >= SIZE.messages
    assert counts["payments of unknown outcome"] > 0
