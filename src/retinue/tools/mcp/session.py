"""One session with an MCP server, from its handshake until it is lost or left.

One task holds the session open, and any task may call it meanwhile. Whichever task finds that the
server has gone tells the transport, which cancels the block of `open`. A lost session is never
reused, and a call is never sent twice, since the server may have run it.

The session keeps the server's list of tools. A notice of a change only raises a counter, and the
list is read again when it is next needed.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio
from mcp import Client, ConnectionClosedError, MCPError, types
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost

from retinue.actors.tasks import Signal
from retinue.errors import leaves
from retinue.messages.parts import ToolResult
from retinue.messages.secrets import redact
from retinue.pauses import Patience
from retinue.tools.mcp.endpoints import Endpoint
from retinue.tools.mcp.results import result_of
from retinue.tools.mcp.transports import transport_for
from retinue.tools.tool import CallFailed

MAX_TOOLS = 10_000
MAX_PAGES = 1000

_LEAVE_SECONDS = 3.0
_RELISTEN_SECONDS = 1.0

_INVALID = "The MCP server's answer was not a valid result, so the outcome is unknown."


class Session:
    """The SDK's client on one of our transports. It can be opened once."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._transport = transport_for(endpoint)
        self._client = Client(
            self._transport.streams(),
            message_handler=self._on_message,
            cache=None,
            validate_tool_results=False,  # The tool has run, so any result is better than none.
        )
        self.tools: list[types.Tool] = []
        self._changes = 0
        self._changes_listed = -1
        self._listing = trio.Lock()
        self._health_check_due = Signal()

    @property
    def alive(self) -> bool:
        return not self._transport.reason

    @property
    def has_state(self) -> bool:
        return self._transport.has_state

    @asynccontextmanager
    async def open(self, timeout: float) -> AsyncIterator[None]:
        """Connect. If that fails, or the server goes later, cancel the block and raise why."""
        transport, left = self._transport, False
        try:
            with transport.scope, Patience(timeout) as patience:
                async with self._client, trio.open_nursery() as watchers:
                    watchers.start_soon(self._run_health_checks, timeout)
                    await watchers.start(self._listen)
                    await self.refresh()
                    await trio.lowlevel.checkpoint_if_cancelled()
                    patience.restart(math.inf)
                    yield
                    left = True
                    patience.restart(_LEAVE_SECONDS)
                    watchers.cancel_scope.cancel()
        except Exception as error:
            transport.lose(_reason(error))
        finally:
            # The first reason stands, so this one counts only if there was no other.
            transport.lose(f"It did not answer within {timeout:g} seconds")
        if not left:
            raise transport.failure()

    def check_health(self) -> None:
        """After a timeout, find out in the background whether the whole server is stuck."""
        self._health_check_due.notify()

    async def refresh(self) -> None:
        """Bring `tools` up to date. A server that cannot list them is lost."""
        async with self._listing:
            if self._changes_listed < (changes := self._changes):
                try:
                    self.tools, self._changes_listed = await self._list(), changes
                except (MCPError, ValueError) as error:
                    self._transport.lose(f"It could not list its tools: {_reason(error)}")

    async def call(
        self, name: str, arguments: dict[str, Any], emit: Callable[[object], None]
    ) -> ToolResult:
        """Send one call, once. If this is cancelled, the SDK tells the server."""

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            emit({"progress": progress, "total": total, "message": message and redact(message)})

        try:
            result = await self._client.call_tool(name, arguments, progress_callback=on_progress)
        except ConnectionClosedError as error:
            self._transport.lose(_reason(error))
            raise CallFailed(
                "The connection to the MCP server was lost during this call. "
                f"{self._endpoint.redact(self._transport.reason)}. The call's outcome is unknown: "
                "it may or may not have taken effect."
            ) from None
        except MCPError as error:
            if error.code == types.PARSE_ERROR:  # A transport reports an invalid answer so.
                raise CallFailed(_INVALID) from None
            message = self._endpoint.redact(error.message)
            raise CallFailed(f"The MCP server answered with an error: {message}") from None
        except ValueError:
            raise CallFailed(_INVALID) from None
        return result_of(result)

    async def _list(self) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            tools += page.tools
            if len(tools) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return tools
        raise ValueError(
            f"the list has over {MAX_TOOLS:,} tools or {MAX_PAGES:,} pages. Have it offer fewer"
        )

    async def _run_health_checks(self, timeout: float) -> None:
        while self.alive:
            await self._health_check_due.wait()
            with Patience(timeout) as waiting, suppress(MCPError, ValueError):
                await self._client.list_tools()  # Any answer will do, even an error.
            if waiting.scope.cancelled_caught:
                self._transport.lose(f"It did not answer within {timeout:g} seconds")

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changes += 1

    async def _listen(self, task_status: trio.TaskStatus[None]) -> None:
        """Since protocol 2026-07-28, a server announces changes only to those who subscribe."""
        tools, started = self._client.server_capabilities.tools, False
        with suppress(ListenNotSupportedError, MCPError):
            while tools and tools.list_changed:
                with suppress(SubscriptionLost):
                    async with self._client.listen(tools_list_changed=True) as changes:
                        self._changes += 1  # There may have been some while nobody listened.
                        if not started:
                            started = True
                            task_status.started()
                        async for _ in changes:
                            self._changes += 1
                await trio.sleep(_RELISTEN_SECONDS)
        if started:
            self._transport.lose("It stopped announcing changes to its tools")
        else:
            task_status.started()


def _reason(error: BaseException) -> str:
    """An error as a sentence without its full stop."""
    error = leaves(error)[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__ is not None:
        error = error.__cause__
    text = error.message if isinstance(error, MCPError) else f"{type(error).__name__}: {error}"
    return text.rstrip(".: ")
