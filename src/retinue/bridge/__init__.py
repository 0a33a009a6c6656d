"""A supervisor on a thread of its own, for plain code and for a busy asyncio loop."""

from retinue.bridge.bridge import Bridge
from retinue.bridge.proxies import (
    ActorProxy,
    AddressProxy,
    AgentProxy,
    Async,
    Blocking,
    GroupProxy,
    HandleProxy,
    SupervisorProxy,
    WorkflowProxy,
)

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
    "WorkflowProxy",
]
