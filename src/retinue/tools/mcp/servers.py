"""A supervisor's connections: one for each `MCP` object, for as long as something can use it."""

from __future__ import annotations

import itertools
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

import attrs
import trio

from retinue.actors.branch import Branch
from retinue.actors.root import Root
from retinue.tools.mcp.connection import RESTART, Connection
from retinue.tools.tool import Tool

if TYPE_CHECKING:
    from mcp import types

    from retinue.tools.mcp.source import MCP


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
