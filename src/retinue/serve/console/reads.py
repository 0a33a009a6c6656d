"""Routes for the console alone. They change with the page, so they are no public interface."""

import time
from typing import Annotated

import msgspec

from retinue.durable.names import id_in, kind_of, readable, unescaped
from retinue.durable.survey import event_times, turns_of
from retinue.serve.console.failures import Failures
from retinue.serve.operations import Call, Operation, Parameter
from retinue.stores import ops

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_LAST = Parameter("last", "query", _Count, "How many turns to give, from the end.")
_SINCE = Parameter("since", "query", _Count, "How many events to pass over.")


async def agents(call: Call) -> dict[str, object]:
    """The kinds hosted here, and the store's recent conversations."""
    link, failures = call.hosting.link, call.hosting._root.service(Failures)
    recent = await failures.marked(link, await link.do(ops.Recent()))
    listed = [_conversation(activity) for activity in recent]
    return {"kinds": call.supervisor._hosted_kinds(), "conversations": listed}


async def turns(call: Call) -> dict[str, object]:
    """The end of a conversation, and how many turns come before it."""
    every = await turns_of(call.hosting.link, call.segment("kind"), call.segment("id"))
    earlier = max(0, len(every) - (call.parameter(_LAST) or 0))
    return {"earlier": earlier, "turns": every[earlier:]}


async def times(call: Call) -> dict[str, object]:
    """The times of a handle's events, our clock, and whether its stream replays earlier text."""
    id, hosting = call.segment("id"), call.hosting
    found = await event_times(hosting.link, id, call.parameter(_SINCE) or 0)
    return {"now": time.time(), "times": found, "replays": bool(hosting.tracker.first_view(id))}


def _conversation(activity: ops.Activity) -> dict[str, object]:
    agent = activity.agent
    names = {"name": readable(agent), "kind": unescaped(kind_of(agent)), "id": id_in(agent)}
    return msgspec.structs.asdict(activity) | names


OPERATIONS = [
    Operation("GET", "/console/api/agents", agents, is_documented=False),
    Operation("GET", "/console/api/turns/{kind}/{id}", turns, is_documented=False),
    Operation("GET", "/console/api/times/{id}", times, is_documented=False),
]
