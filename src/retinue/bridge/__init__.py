"""Retinue from asyncio and from plain code."""

from retinue.bridge.bridge import Bridge
from retinue.bridge.groups import GroupProxy, SupervisorProxy
from retinue.bridge.handles import HandleProxy
from retinue.bridge.proxy import Async, Blocking
from retinue.bridge.senders import ActorProxy, AddressProxy, AgentProxy

__all__ = [
    "ActorProxy",
    "AddressProxy",
    "AgentProxy",
    "Async",
    "Blocking",
    "Bridge",
    "GroupProxy",
    "HandleProxy",
    "SupervisorProxy",
]
