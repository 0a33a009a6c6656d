"""Routes for the console alone. They change with the page, so they are no public interface."""

import time
from typing import Annotated

import msgspec

from retinue.runtime.hosted.names import id_in, kind_of, readable, unescaped
from retinue.runtime.hosted.survey import event_times, turns_of
from retinue.serve.operations import Call, Operation, Parameter
from retinue.stores import ops
from retinue.stores.link import Link

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_LAST = Parameter("last", "query", _Count, "How many turns to give, from the end.")
_SINCE = Parameter("since", "query", _Count, "How many events to pass over.")


async def agents(call: Call) -> dict[str, object]:
    """The kinds hosted here, and the store's recent conversations."""
    recent = await _link(call).do(ops.Recent())
    listed = [_conversation(activity) for activity in recent]
    return {"kinds": call.supervisor._hosted_kinds(), "conversations": listed}


async def turns(call: Call) -> dict[str, object]:
    """The end of a conversation, and how many turns come before it."""
    every = await turns_of(_link(call), call.segment("kind"), call.segment("id"))
    earlier = max(0, len(every) - (call.parameter(_LAST) or 0))
    return {"earlier": earlier, "turns": every[earlier:]}


async def times(call: Call) -> dict[str, object]:
    """The times of a handle's events, and our clock, since a browser's may differ."""
    found = await event_times(_link(call), call.segment("id"), call.parameter(_SINCE) or 0)
    return {"now": time.time(), "times": found}


def _link(call: Call) -> Link:
    return call.supervisor._open_hosting().link


def _conversation(activity: ops.Activity) -> dict[str, object]:
    agent = activity.agent
    names = {"name": readable(agent), "kind": unescaped(kind_of(agent)), "id": id_in(agent)}
    return msgspec.structs.asdict(activity) | names


OPERATIONS = [
    Operation("GET", "/console/api/agents", agents, is_documented=False),
    Operation("GET", "/console/api/turns/{kind}/{id}", turns, is_documented=False),
    Operation("GET", "/console/api/times/{id}", times, is_documented=False),
]
