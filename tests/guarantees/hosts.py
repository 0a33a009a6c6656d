"""All that differs between trio and asyncio as the host: how users' code sleeps, waits and cancels.

trio has one way to do each. asyncio has many, so the program's seed picks one every time.
"""

import asyncio
import gc
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from random import Random

import anyio
import outcome
import trio

from tests.guarantees import scheduler
from tests.support import virtual_loop


class Trio:
    guest_rounds = 0

    def __init__(self, seed=0):
        self._seed = seed

    def run(self, main, watch, disturb):
        """Return why `main` never ended, if it did not."""
        return scheduler.run(main, lambda: (watch(), disturb()), self._seed)

    sleep = staticmethod(trio.sleep)
    now = staticmethod(trio.current_time)
    heed_cancel = staticmethod(trio.lowlevel.checkpoint_if_cancelled)
    tasks = staticmethod(trio.open_nursery)

    async def take(self, seconds, unwind):
        """Take `seconds`, and then `unwind` more that no cancel can cut short."""
        try:
            await trio.sleep(seconds)
        finally:
            await self.unwind(unwind)

    async def unwind(self, seconds):
        if seconds:
            with trio.CancelScope(shield=True):
                await trio.sleep(seconds)

    async def perform(self, work):
        """Await `work()`, perhaps in a task of its own."""
        return await work()

    async def give_up_after(self, seconds, work):
        with trio.move_on_after(seconds):
            return await work()

    def scope(self):
        return _Scope(trio.CancelScope())

    @asynccontextmanager
    async def in_background(self, work):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            yield
            nursery.cancel_scope.cancel()


class Asyncio(trio.abc.Instrument):
    loop_class = asyncio.SelectorEventLoop
    guest_rounds = 0

    def __init__(self, seed=0):
        self._seed = seed
        self._pick = Random(seed).choice

    def run(self, main, watch, disturb):
        """Users cannot act in the middle of trio's steps, but a handle is watched there too."""
        watcher = scheduler.AfterEachStep(watch)
        try:
            with scheduler.seeded(self._seed):
                virtual_loop.run(main, self.loop_class, self._seed, disturb, [watcher, self])
        except virtual_loop.Hang as hang:
            why = str(hang)
        else:
            return watcher.raise_first_error()
        gc.collect()
        return why

    def after_io_wait(self, timeout):
        self.guest_rounds += 1

    sleep = staticmethod(asyncio.sleep)
    now = staticmethod(virtual_loop.now)

    async def heed_cancel(self):
        """For code that goes on after `take`, which may have lost the only cancel."""
        if asyncio.current_task().cancelling():
            raise asyncio.CancelledError

    @asynccontextmanager
    async def tasks(self):
        async with asyncio.TaskGroup() as group:
            yield _Tasks(group)

    async def take(self, seconds, unwind):
        async def work():
            try:
                await asyncio.sleep(seconds)
            finally:
                await self.unwind(unwind)

        await self.perform(work)

    async def unwind(self, seconds):
        """A cancel that comes meanwhile is raised afterwards, or lost, as it is in much code."""
        if not seconds:
            return
        cleaning, cancel = asyncio.create_task(asyncio.sleep(seconds)), None
        with anyio.CancelScope(shield=True):
            while not cleaning.done():
                try:
                    await asyncio.shield(cleaning)
                except asyncio.CancelledError as error:
                    cancel = error
        if cancel and self._pick((True, False)):
            raise cancel

    async def perform(self, work):
        return await self._pick(_WAYS_TO_AWAIT)(work)

    async def give_up_after(self, seconds, work):
        with suppress(TimeoutError):
            return await self._pick(_WAYS_TO_GIVE_UP)(seconds, work)

    def scope(self):
        return self._pick((_TaskScope, _TimeoutScope, lambda: _Scope(anyio.CancelScope())))()

    @asynccontextmanager
    async def in_background(self, work):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work())
            yield
            task.cancel()


class Uvloop(Asyncio):
    @property
    def loop_class(self):
        import uvloop

        return uvloop.Loop


class _Tasks:
    def __init__(self, group):
        self._group = group

    def start_soon(self, work, *arguments):
        """It starts with no context variables, even if `on_event` is the one who calls."""
        self._group.create_task(work(*arguments), context=Context())


# Scopes. `run` returns early once `cancel` is called, which may be before or after it.


class _Scope:
    def __init__(self, scope):
        self._scope = scope
        self.cancel = scope.cancel

    async def run(self, work):
        with self._scope:
            await work()


class _TaskScope:
    _task, _is_cancelled = None, False

    def cancel(self):
        self._is_cancelled = True
        if self._task:
            self._task.cancel()

    async def run(self, work):
        if not self._is_cancelled:
            self._task = asyncio.create_task(work())
            try:
                await self._task
            except asyncio.CancelledError:
                if asyncio.current_task().cancelling() or not self._is_cancelled:
                    raise


class _TimeoutScope:
    _timeout, _deadline = None, None

    def cancel(self):
        self._deadline = 0
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)

    async def run(self, work):
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline) as self._timeout:
                try:
                    await work()
                finally:
                    self._timeout = None


# Ways to await


async def _directly(work):
    return await work()


async def _in_a_task(work):
    return await asyncio.create_task(work())


async def _in_a_task_group(work):
    try:
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work())
    except ExceptionGroup as errors:
        (error,) = errors.exceptions
    else:
        return task.result()
    raise error


async def _in_anyios_task_group(work):
    async def keep():
        results.append(await outcome.acapture(work))

    results = []
    async with anyio.create_task_group() as group:
        group.start_soon(keep)
    return results[0].unwrap()


async def _by_gather(work):
    (result,) = await asyncio.gather(work())
    return result


async def _by_wait_for(work):
    return await asyncio.wait_for(work(), 3600)


_WAYS_TO_AWAIT = (
    *(_directly, _directly, _in_a_task, _in_a_task_group),
    *(_in_anyios_task_group, _by_gather, _by_wait_for),
)


# Ways to give up


async def _after_timeout(seconds, work):
    async with asyncio.timeout(seconds):
        return await work()


async def _after_wait_for(seconds, work):
    return await asyncio.wait_for(work(), seconds)


async def _after_anyios_deadline(seconds, work):
    with anyio.fail_after(seconds):
        return await work()


async def _leaving_it_behind(seconds, work):
    task = asyncio.create_task(work())
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    await asyncio.wait([task], timeout=seconds)
    return task.result() if task.done() else None


_WAYS_TO_GIVE_UP = (_after_timeout, _after_wait_for, _after_anyios_deadline, _leaving_it_behind)
