import contextlib

import anyio
import msgspec

from retinue import ActionStarted, Supervisor, Workflow

DAY = 86_400


class Claim(msgspec.Struct):
    order: int
    email: str = "someone@example.com"


class Verdict(msgspec.Struct):
    dollars: int


class Receipt(msgspec.Struct):
    order: int
    dollars: int


class Shop:
    """The functions of these tests, and what they have done."""

    def __init__(self):
        self.done, self.is_down = [], False

    async def pay(self, order: int, dollars: int) -> Receipt:
        self.done.append(("pay", order, dollars))
        return Receipt(order, dollars)

    async def note(self, what):
        self.done.append(what)
        return what

    async def mail(self) -> None:
        self.done.append("mail")
        if self.is_down:
            raise ConnectionError("no route")

    async def hang(self) -> None:
        self.done.append("hang")
        await anyio.sleep_forever()


async def started(handle, name):
    async for event in handle.events():
        if isinstance(event, ActionStarted) and event.name == name:
            return event
    raise AssertionError(await handle.result())


async def states(handle):
    return {action.name: action.state for action in await handle.actions()}


async def run_once(function, input=None):
    async with Supervisor() as s:
        handle = s.spawn(Workflow(function)).send(input)
        with contextlib.suppress(Exception):
            await handle.result()
    return (await handle.result()).unwrap()
