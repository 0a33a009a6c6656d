"""One turn, with no supervisor to write."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar, Unpack, overload

from retinue.actors.actor import send_job
from retinue.actors.handle import Handle
from retinue.actors.loops import either_loop
from retinue.actors.mailbox import current_caller
from retinue.agents.agent import Agent
from retinue.agents.budgets import Limits
from retinue.agents.compaction import Compactor
from retinue.agents.hooks import Hooks
from retinue.agents.sends import Result, Send, SendOptions, make_send
from retinue.agents.step import SystemPrompt
from retinue.messages.parts import Message
from retinue.models.model import Model
from retinue.supervisor import Supervisor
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
@asynccontextmanager
async def stream(
    model: Model | str, input: object, *, output: object = None, **options: Any
) -> AsyncIterator[Handle[Result[Any]]]:
    """Like `generate`, but gives the handle. Leaving waits for the turn, unless you cancel it."""
    for_send = {name: options.pop(name) for name in SendOptions.__annotations__ if name in options}
    send = make_send(input, output, **for_send)
    async with Supervisor() as supervisor:
        agent = supervisor.spawn(Agent(model, **options))
        yield await _start(agent, send)


@either_loop
async def _start(agent: Agent, send: Send) -> Handle[Result[Any]]:
    """The block owns the turn as an `ask` would, so inside a tool its usage flows up."""
    return Handle(send_job(agent, send, current_caller()))
