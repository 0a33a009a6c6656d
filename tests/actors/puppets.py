"""An actor that does as it is told, and things to tell it."""

from contextlib import asynccontextmanager

import trio

from retinue import Actor


class Puppet(Actor):
    """Runs a message that is an async function, raises an exception, and echoes the rest."""

    def __init__(self, name=None, log=None, *, enter=None, leave=None, background=None):
        super().__init__(name)
        self.log = [] if log is None else log
        self.enter, self.leave, self.background = enter, leave, background

    @asynccontextmanager
    async def lifespan(self):
        if self.enter:
            await self.enter()
        self.log.append(f"+{self.name}")
        async with trio.open_nursery() as self.nursery:
            if self.background:
                self.nursery.start_soon(self.background)
            yield
            self.nursery.cancel_scope.cancel()
        if self.leave:
            await self.leave()
        self.log.append(f"-{self.name}")

    async def receive(self, message):
        if isinstance(message, BaseException):
            raise message
        return await message() if callable(message) else message


def nap(seconds, then=None):
    async def work():
        await trio.sleep(seconds)
        return await then() if then else seconds

    return work


def shielded(work):
    async def run():
        with trio.CancelScope(shield=True):
            return await work()

    return run


def fail_once(after=0):
    errors = [OSError("once")]

    async def work():
        if errors:
            await trio.sleep(after)
            raise errors.pop()

    return work


async def by_ask(actor, message):
    return await actor.ask(message)


async def by_result(actor, message):
    return await actor.send(message).result()


async def by_events(actor, message):
    handle = actor.send(message)
    async for _ in handle.events():
        pass
    return await handle.result()


async def outcome(handle):
    try:
        return await handle.result()
    except Exception as error:
        return error


def states(handles):
    return [handle.state for handle in handles]
