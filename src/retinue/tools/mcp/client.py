"""`MCP`: the description of a server, and the choice of its tools."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import attrs
import trio

from retinue.actors.actor import Actor
from retinue.actors.branch import Branch
from retinue.actors.node import check_name
from retinue.actors.restart import Restart
from retinue.actors.root import Root
from retinue.actors.signal import Signal
from retinue.checks import check_amount, check_type, invalid, json_object, shown
from retinue.errors import RetinueError
from retinue.messages.approvals import Approver
from retinue.tools.context import ToolContext
from retinue.tools.mcp.address import PathLike, Program, Site
from retinue.tools.registry import ToolSource
from retinue.tools.tool import (
    Approval,
    CallFailed,
    Tool,
    as_tool_name,
    checked_approval,
    checked_approver,
)

if TYPE_CHECKING:
    from mcp import types

    from retinue.tools.mcp.session import Session


_serials = itertools.count(1)


class MCP(ToolSource):
    """All the tools of an MCP server: a `command` to run, or a streamable HTTP `url`.

    Agents that share this object share one connection, which opens at the first step to need it
    and ends with their supervisor or with this object. `allow` and the keys of `approval` and
    `approver` are the server's own names for its tools, without `prefix`. `timeout` bounds each
    call, in seconds.
    """

    def __init__(
        self,
        *,
        command: Sequence[PathLike] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: PathLike | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
        prefix: str = "",
        allow: Collection[str] | None = None,
        approval: Approval | Mapping[str, Approval] = False,
        approver: Approver | Mapping[str, Approver] = "operator",
        timeout: float | None = 300,
        connect_timeout: float = 60,
    ) -> None:
        if find_spec("mcp") is None:
            raise invalid("MCP needs the mcp extra. Run: pip install 'retinue[mcp]'")
        self._address: Program | Site
        if command is not None and url is None and headers is None:
            self._address = Program(command, env, cwd)
        elif url is not None and command is None and env is None and cwd is None:
            self._address = Site(url, headers)
        else:
            raise invalid("Give MCP either command (with env and cwd) or url (with headers).")
        self.name = f"mcp-{next(_serials)}" if name is None else name
        check_name(self.name)
        check_type("prefix", prefix, str)
        self._prefix = prefix and prefix.removesuffix("_") + "_"
        self._allow = None if allow is None else _checked_names(allow)
        rules = approval if isinstance(approval, Mapping) else {}
        self._approvals = {tool: checked_approval(rule) for tool, rule in rules.items()}
        self._approval = False if isinstance(approval, Mapping) else checked_approval(approval)
        named = approver if isinstance(approver, Mapping) else {}
        self._approvers = {tool: checked_approver(who) for tool, who in named.items()}
        self._approver: Approver = (
            "operator" if isinstance(approver, Mapping) else checked_approver(approver)
        )
        self._check_guarded()
        self._timeout = math.inf if timeout is None else timeout
        self._connect_timeout = connect_timeout
        check_amount("timeout", self._timeout, zero=False)
        check_amount("connect_timeout", connect_timeout, zero=False)

    def __repr__(self) -> str:
        return f"<MCP {self.name!r} ({self._address.label})>"

    def _prepare(self, root: Root) -> None:
        root.service(Servers).group(root)

    async def _tools(self, root: Root, native_search: bool) -> Sequence[Tool]:
        offer = root.service(Servers).offer(self, root)
        listing = (await offer.lease.connection.session()).tools
        if offer.listing is None:  # a name that fitted once is no slip, though its tool may go
            names = [listed.name for listed in listing]
            self._check_known("allow", self._allow or (), names)
            self._check_known("approval", self._approvals, names)  # or a slip would unguard a tool
            self._check_known("approver", self._approvers, names)
        if offer.listing is not listing:
            offer.tools, offer.listing = self._choose(listing, offer.lease), listing
        return offer.tools

    def _choose(self, listing: list[types.Tool], lease: Lease) -> list[Tool]:
        tools: dict[str, RemoteTool] = {}
        for listed in listing:
            if self._allow is None or listed.name in self._allow:
                name = as_tool_name(self._prefix + listed.name)
                if name in tools and tools[name].listed_name != listed.name:  # pages can overlap
                    raise self._clash(name, tools[name].listed_name, listed.name)
                approval = self._approvals.get(listed.name, self._approval)
                approver = self._approvers.get(listed.name, self._approver)
                tools[name] = RemoteTool(name, listed, lease, approval, approver, self._timeout)
        return list(tools.values())

    def _check_guarded(self) -> None:
        """An approver alone guards nothing, though it reads as if it did."""
        if self._approval:
            return
        if self._approver == "user" and not self._approvals:
            raise invalid("approver says who may decide a call, but none needs it. Add approval.")
        if unguarded := sorted(map(repr, self._approvers.keys() - self._approvals.keys())):
            raise invalid(f"approver names {', '.join(unguarded)}, so approval must name it too.")

    def _check_known(self, option: str, wanted: Collection[str], names: list[str]) -> None:
        if unknown := sorted(map(repr, set(wanted) - set(names))):
            raise invalid(
                f"{option} names {', '.join(unknown)}, which the MCP server {self.name!r} does not "
                f"have. Its tools are: {', '.join(names) or 'none'}."
            )

    def _clash(self, name: str, first: str, second: str) -> RetinueError:
        return RetinueError(
            f"The tools {first!r} and {second!r} of the MCP server {self.name!r} would both be "
            f"named {name!r}. Leave one out with allow=.",
            code="TOOL_REGISTRY_DUPLICATE",
            details={"name": name},
        )


def _checked_names(allow: Collection[str]) -> frozenset[str]:
    is_list = isinstance(allow, Collection) and not isinstance(allow, str)
    if not (is_list and all(isinstance(name, str) for name in allow)):
        raise invalid(f'allow is a list of names, such as ["read_file"], not {shown(allow)}.')
    return frozenset(allow)


# FOLD: One of a server's tools.


class RemoteTool(Tool):
    """It outlasts a session: a call goes to whichever is open when it starts."""

    def __init__(
        self,
        name: str,
        listed: types.Tool,
        lease: Lease,
        approval: Approval,
        approver: Approver,
        timeout: float,
    ) -> None:
        schema = json_object(f"The schema of {name!r}", listed.input_schema)
        schema["properties"] = schema.get("properties") or {}  # some providers insist
        super().__init__(name, listed.description or listed.title or "", schema)
        self.listed_name = listed.name
        self._lease = lease
        self._approval = approval
        self._approver = approver
        self._timeout = timeout

    def _checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        defaults = {
            name: schema["default"]
            for name, schema in self.parameters["properties"].items()
            if isinstance(schema, dict) and "default" in schema
        }
        return super()._checked(defaults | arguments)

    async def _invoke(self, arguments: dict[str, Any], context: ToolContext) -> object:
        session = await self._lease.connection.session()
        with trio.move_on_after(self._timeout):
            return await session.call(self.listed_name, arguments, context.emit)
        session.doubt()
        raise CallFailed(
            f"The call timed out after {self._timeout:g} seconds. The MCP server was asked to "
            "cancel it, but its outcome is unknown: it may or may not have taken effect."
        )


# FOLD: A supervisor's connections: one for each `MCP` object, for as long as something can use it.


@attrs.frozen(eq=False)
class Lease:
    """Keeps a connection open. Each tool holds it, since a step can outlast its `MCP` object."""

    connection: Connection


@attrs.define
class Offer:
    """The tools that were made from a server's last listing."""

    lease: Lease
    listing: list[types.Tool] | None = None
    tools: list[Tool] = attrs.Factory(list)


class Servers:
    """A supervisor's service."""

    def __init__(self) -> None:
        # Weak, or a factory that makes an `MCP` for each agent would pile up processes.
        self._offers: weakref.WeakKeyDictionary[MCP, Offer] = weakref.WeakKeyDictionary()
        self._leases: dict[weakref.ref[Lease], Connection] = {}
        self._group: Branch | None = None
        self._serials = itertools.count(1)
        self._token = trio.lowlevel.current_trio_token()

    def group(self, root: Root) -> Branch:
        """Keeps a server's crash from the agents. Made before them, so that it stops after them."""
        if self._group is None:
            self._group = root.top.group("MCP servers", "one_for_one", RESTART)
        return self._group

    def offer(self, server: MCP, root: Root) -> Offer:
        if server not in self._offers:
            name = f"{server.name}#{next(self._serials)}"  # agents are often named after servers
            connection = Connection(
                name, server._address, server._connect_timeout, self.group(root)
            )
            lease = Lease(connection)
            self._leases[weakref.ref(lease, self._released)] = connection
            self._offers[server] = Offer(lease)
        return self._offers[server]

    def _released(self, lease: weakref.ref[Lease]) -> None:
        """The garbage collector calls this, from any thread and at any moment."""
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._leases.pop(lease).retire)


# FOLD: The supervised task that keeps a session with one server open.

# About 25 seconds of attempts in a row. After those, the next step to need the server tries again.
RESTART = Restart(max_restarts=8, within=10, backoff=0.1, then="stop")


class Connection(Actor[None, None]):
    """Each life is one session. Calls go straight to that, past the mailbox, so they overlap."""

    def __init__(self, name: str, address: Program | Site, timeout: float, group: Branch) -> None:
        super().__init__(name)
        self._address = address
        self._timeout = timeout
        self._group = group
        self._session: Session | None = None
        self._failure: RetinueError | None = None
        self._changed = Signal()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        # The SDK takes over half a second to import, and other agents are running.
        module = await trio.to_thread.run_sync(import_module, "retinue.tools.mcp.session")
        session: Session = module.Session(self._address)
        try:
            async with session.open(self._timeout):
                self._session, self._failure = session, None
                self._changed.notify()
                yield
        except RetinueError as failure:
            self._failure = failure
            if self._session is None and self._cell is not None:
                self._cell.close("it could not connect")  # likely a mistake, so say so at once
            raise
        finally:
            self._changed.notify()

    async def session(self) -> Session:
        """A live session that knows its tools. Starts the server, or waits for its restart."""
        await self._start()
        # A first attempt ends by its own timeout, with a better account of what went wrong.
        while self._supervised and self._session is None:
            await self._changed.wait()
        with trio.move_on_after(self._timeout):
            while self._supervised:
                if (session := self._session) and session.alive:
                    await session.refresh()
                    if session.alive:
                        return session
                else:
                    await self._changed.wait()
        if self._session is not None:
            self._session.doubt()
        raise RetinueError(
            f"The MCP server {self.name!r} ({self._address.label}) is not available. "
            f"{self._failure or f'It did not answer within {self._timeout:g} seconds.'}",
            code="MCP_UNAVAILABLE",
            cause=self._failure,
        )

    def retire(self) -> None:
        """End the session in the background, since nothing can use it any more."""
        if self._cell is not None and self._group.root.open:
            self._cell.close("nothing uses it any more")
            self._group.drop(self._cell)

    @property
    def _supervised(self) -> bool:
        return self._cell is not None and self._cell.closed is None

    async def _start(self) -> None:
        if self._supervised:
            return
        if (cell := self._cell) is not None:
            await self._group.remove(cell)
        if self._cell is cell:  # or another task was quicker
            self._session = None
            self._group.root.shared_variables().run(self._group.spawn, self, RESTART, 1)
