"""One turn of Claude Code, with no supervisor to write."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

from retinue.actors.restart import Restart
from retinue.actors.root import Root
from retinue.agents.results import Result
from retinue.checks import invalid
from retinue.claude_code.agent import ClaudeCode
from retinue.errors import ResultError
from retinue.messages.events import Event, ResultMessage

T = TypeVar("T")


class _SingleTurn(ClaudeCode):
    async def _failure(self, result: ResultMessage) -> ResultError:
        assert self._process is not None
        await self._process.finish()  # so that the error tells how it exited
        return await super()._failure(result)


@overload
async def query(prompt: object, *, output: None = None, **options: Any) -> Result[str]: ...
@overload
async def query(prompt: object, *, output: type[T], **options: Any) -> Result[T]: ...
@overload
async def query(prompt: object, *, output: object, **options: Any) -> Result[Any]: ...
async def query(
    prompt: object,
    *,
    output: object = None,
    context: dict[str, Any] | None = None,
    on_event: Callable[[Event], object] | None = None,
    **options: Any,
) -> Result[Any]:
    """Run one turn and wait for the process to exit. It takes the options of `ClaudeCode`."""
    agent = _SingleTurn(**{"name": "claude-code", **options})
    if agent._hooks.approve == "defer":
        raise invalid("query() has no supervisor to decide a deferred approval. Use ClaudeCode.")
    root = Root("one_for_one", Restart(then="stop"), on_event, None)
    async with root.running():
        root.top.spawn(agent, None, 1)
        return await agent.ask(prompt, output=output, context=context)
