"""The second half of a step: its tool calls, and the boundary that each one's outcome crosses."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import trio
from trio.lowlevel import checkpoint_if_cancelled

from retinue.actors.caller import CALLER
from retinue.agents import records
from retinue.agents.fatal import FatalCall
from retinue.agents.overrides import raises_tool_errors
from retinue.agents.reports import error_text, report
from retinue.agents.turn import ActiveTurn
from retinue.errors import ToolFatalError, leaves
from retinue.messages.events import ToolStarted
from retinue.messages.parts import ToolCall, ToolResult
from retinue.messages.text import shorten
from retinue.tools.context import ToolContext
from retinue.tools.registry import Toolset
from retinue.tools.tool import CallFailed

T = TypeVar("T")


async def run_calls(turn: ActiveTurn, toolset: Toolset) -> None:
    """Answer every call that the turn waits for, unless one of them ends it."""
    calls = list(turn.progress.waiting.values())
    width = turn.agent._limits.max_parallel_tools
    await each(calls, lambda call: run_call(turn, call, toolset), width)


async def each(items: Sequence[T], do: Callable[[T], Awaitable[object]], width: int) -> None:
    """Do `width` items at a time. The first error cancels the rest, and is raised as itself."""
    if len(items) == 1:
        await do(items[0])
        return
    remaining = iter(items)
    errors: list[Exception] = []

    async def work() -> None:
        try:
            for item in remaining:
                await do(item)
        except Exception as error:
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(min(width, len(items))):
            nursery.start_soon(work)
    if errors:
        raise errors[0]


async def run_call(turn: ActiveTurn, call: ToolCall, toolset: Toolset) -> None:
    await checkpoint_if_cancelled()
    job, limit = turn.job, turn.agent._limits.max_result_chars
    turn.commit(records.CallStarted(call.id))
    job.emit(ToolStarted(job.path, job.call_id, call))
    try:
        result, ending = report(call, await _invoke(turn, call, toolset), limit), None
    except Exception as error:
        result = ToolResult(call.id, call.name, shorten(error_text(error), limit), True)
        ending = _ending(turn, call, error)
    turn.answer(result)
    if ending is not None:
        raise ending


async def _invoke(turn: ActiveTurn, call: ToolCall, toolset: Toolset) -> object:
    tool = toolset.tools.get(call.name)
    if tool is None:
        known = ", ".join(toolset.tools) or "none"
        raise CallFailed(f"Unknown tool {shorten(call.name, 100)!r}. The tools are: {known}.")
    if call.malformed is not None:
        raise CallFailed(f"Invalid arguments, so the call was not run: {call.malformed}")
    context = ToolContext(turn.context, call.id)
    token = CALLER.set(context._caller)
    try:
        return await tool._invoke(call.arguments, context)
    except BaseExceptionGroup as group:
        # What a tool's clean-up raises beside a cancel is no crash of the agent.
        raise (group.split(Exception)[1] or group) from None
    finally:
        CALLER.reset(token)
        await context._close()


def _ending(turn: ActiveTurn, call: ToolCall, error: Exception) -> Exception | None:
    """What the turn must raise because a call raised `error`. Usually nothing."""
    for leaf in leaves(error):
        if isinstance(leaf, ToolFatalError):
            return FatalCall(leaf, call.name)
    if not isinstance(error, CallFailed) and raises_tool_errors(turn.job.cell.root):
        return error
    return None
