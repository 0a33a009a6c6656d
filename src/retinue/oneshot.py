"""One turn, with no supervisor to write."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, Unpack, overload

from trio.lowlevel import enable_ki_protection

from retinue.actors.actor import send_job
from retinue.actors.handle import Handle
from retinue.actors.loops import either_loop
from retinue.actors.mailbox import current_caller
from retinue.agents.agent import Agent
from retinue.agents.budgets import Books, Limits, ledger_of
from retinue.agents.compaction import Compactor
from retinue.agents.hooks import Hooks
from retinue.agents.requests import Requests
from retinue.agents.sends import Result, Send, SendOptions, make_send
from retinue.agents.step import SystemPrompt
from retinue.messages.parts import Message
from retinue.models.model import Model
from retinue.supervisor import Supervisor, root_of
from retinue.tools.registry import ToolLike, ToolRegistry

T = TypeVar("T")


class _Options(SendOptions, total=False):
    name: str | None
    system: SystemPrompt | None
    tools: Iterable[ToolLike]
    registry: ToolRegistry | None
    deps: Any
    limits: Limits
    hooks: Hooks
    compactor: Compactor | None
    history: Iterable[Message]


@overload
async def generate(
    model: Model | str, input: object, *, output: None = None, **options: Unpack[_Options]
) -> Result[str]: ...
@overload
async def generate(
    model: Model | str, input: object, *, output: type[T], **options: Unpack[_Options]
) -> Result[T]: ...
@overload
async def generate(
    model: Model | str, input: object, *, output: object, **options: Unpack[_Options]
) -> Result[Any]: ...
@either_loop
async def generate(
    model: Model | str, input: object, *, output: object = None, **options: Unpack[_Options]
) -> Result[Any]:
    """Run one turn of a new agent. It takes the options of `Agent` and of `send`."""
    async with stream(model, input, output=output, **options) as handle:
        return await handle.result()


@overload
def stream(
    model: Model | str, input: object, *, output: None = None, **options: Unpack[_Options]
) -> AbstractAsyncContextManager[Handle[Result[str]]]: ...
@overload
def stream(
    model: Model | str, input: object, *, output: type[T], **options: Unpack[_Options]
) -> AbstractAsyncContextManager[Handle[Result[T]]]: ...
@overload
def stream(
    model: Model | str, input: object, *, output: object, **options: Unpack[_Options]
) -> AbstractAsyncContextManager[Handle[Result[Any]]]: ...
def stream(
    model: Model | str, input: object, *, output: object = None, **options: Any
) -> AbstractAsyncContextManager[Handle[Result[Any]]]:
    """Like `generate`, but gives the handle. Leaving waits for the turn, unless you cancel it."""
    for_send = {name: options.pop(name) for name in SendOptions.__annotations__ if name in options}
    return _Stream(make_send(input, output, **for_send), Agent(model, **options))


class _Stream:
    """This is no generator, since asyncio would close that as the user's own was leaving it."""

    def __init__(self, send: Send, agent: Agent) -> None:
        self._send, self._agent, self._supervisor = send, agent, Supervisor()

    @enable_ki_protection
    async def __aenter__(self) -> Handle[Result[Any]]:
        supervisor = await self._supervisor.__aenter__()
        root_of(supervisor).service(Requests).can_be_answered = False
        try:
            return await _start(supervisor.spawn(self._agent), self._send)
        except BaseException as error:
            await supervisor.__aexit__(type(error), error, error.__traceback__)
            raise

    @enable_ki_protection
    async def __aexit__(self, *ending: Any) -> None:
        await self._supervisor.__aexit__(*ending)


@either_loop
async def _start(agent: Agent, send: Send) -> Handle[Result[Any]]:
    """The block owns the turn as an `ask` would, so inside a tool its usage flows up."""
    job = send_job(agent, send, caller := current_caller())
    if caller is not None and (ledger := ledger_of(caller.job)):
        job.cell.root.service(Books).ledger = ledger  # Its own supervisor has no store.
    return Handle(job)
