"""Worker processes, each of which is replaced when it ends."""

import multiprocessing
import signal
from contextlib import asynccontextmanager

import trio

from tests.chaos import worker
from tests.chaos.log import until


class Fleet:
    def __init__(self, url, log, kinds, host_loop):
        self.workers = {}
        self._url = url
        self._log = log
        self._kinds = kinds
        self._host_loop = host_loop
        # Forked from a process that has only made the imports, a worker starts in milliseconds.
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(["pytest", "retinue.testing", "coredis", "psycopg"])

    async def ready(self):
        def count():
            pids = {line.pid for line in self._log.lines("ready")}
            return sum(each.pid in pids and each.is_alive() for each in self.workers.values())

        await until(lambda: count() == len(self._kinds))

    async def keep(self, slot):
        arguments = (self._url, self._log.path, self._kinds[slot], self._host_loop)
        while True:
            self.workers[slot] = process = self._forks.Process(target=worker.main, args=arguments)
            process.start()
            try:
                await trio.lowlevel.wait_readable(process.sentinel)
            finally:
                process.kill()
                process.join()
            assert process.exitcode in (0, -signal.SIGKILL), "a worker failed"


@asynccontextmanager
async def fleet_of(url, log, *kinds, host_loop="trio"):
    fleet = Fleet(url, log, kinds, host_loop)
    async with trio.open_nursery() as nursery:
        for slot in range(len(kinds)):
            nursery.start_soon(fleet.keep, slot)
        await fleet.ready()
        yield fleet
        nursery.cancel_scope.cancel()
