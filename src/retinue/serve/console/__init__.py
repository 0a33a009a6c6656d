"""The console: a page of static files, and the routes that only that page calls.

The files hold no data, so they need no token. The routes under /console/api change with the page,
so they are no public interface and are left out of the OpenAPI document.
"""

import time
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

import msgspec
from msgspec.structs import asdict
from starlette.responses import Response

from retinue.durable.listing import first_page
from retinue.durable.names import agent_name, escaped, id_in, kind_of, readable, unescaped
from retinue.durable.transcripts import Detailed, event_times, read_turns
from retinue.serve.conversations import stored_turn
from retinue.serve.operations import Access, Operation, Parameter, Request
from retinue.serve.responses import not_found
from retinue.stores import ops
from retinue.supervisor import hosted_kinds

# With no Trusted Types policy, the browser refuses to parse any string of ours as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
# On some Windows machines `mimetypes` calls a script plain text, so it is not used.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


_RECENT = 2000
_AT_WORK: tuple[ops.Condition, ...] = ("queued", "running", "waiting")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_LAST = Parameter("last", "query", _Count, "How many turns to give, from the end.")
_Time = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_AFTER = Parameter("after", "query", _Time, "Leave out what has been at rest since this time.")
_SINCE = Parameter("since", "query", _Count, "How many events to pass over.")


async def page(request: Request) -> Response:
    """An operator whom the browser's cookies have named is not asked for the token."""
    html = _FILES["index.html"]
    if request.view.caller.operator:
        html = html.replace(b"<body", b"<body data-signed-in", 1)
    return Response(html, headers=_HEADERS, media_type="text/html")


async def static(request: Request) -> Response:
    if (name := request.segment("name")) not in _FILES:
        raise not_found(f"The console has no file {name!r}.")
    return Response(_FILES[name], headers=_HEADERS, media_type=_TYPES.get(PurePath(name).suffix))


async def agents(request: Request) -> dict[str, object]:
    """The kinds hosted here, and the recent conversations, or only those that may have changed."""
    reads = [ops.ListAgents(_RECENT)]
    if (after := request.parameter(_AFTER)) is not None:
        reads = [ops.ListAgents(_RECENT, cursor=ops.Cursor(after), is_rising=True)]
        # The inbox of one that has work can change while its `since` does not.
        reads += [ops.ListAgents(_RECENT, condition=condition) for condition in _AT_WORK]
    calls = [request.hosting.link.submit(read) for read in reads]
    found = {each.agent: each for call in calls for each in await call.get()}
    listed = list(map(_conversation, found.values()))
    return {"kinds": hosted_kinds(request.supervisor), "conversations": listed}


async def turns(request: Request) -> dict[str, object]:
    """The end of a conversation, and how many turns come before it."""
    kind, id, last = request.segment("kind"), request.segment("id"), request.parameter(_LAST) or 0
    link, agent = request.hosting.link, agent_name(kind, id)
    alike = link.submit(first_page(kind, None, id))  # It joins the batch that reads the turns.
    read, earlier = await read_turns(link, agent, last), 0
    totals = [each.turns for each in await alike.get() if each.agent == agent]
    if len(read) == last:
        # The list misses it only if a page of others, whose ids begin with its id, changed later.
        earlier = max(0, (totals[0] if totals else len(await read_turns(link, agent))) - last)
    return {"earlier": earlier, "turns": list(map(_turn, read))}


async def times(request: Request) -> dict[str, object]:
    """The times of a handle's events, our clock, and whether its stream replays earlier text."""
    id, hosting = request.segment("id"), request.hosting
    found = await event_times(hosting.link, id, request.parameter(_SINCE) or 0)
    return {"now": time.time(), "times": found, "replays": bool(hosting.tracker.first_job(id))}


async def owner(request: Request) -> dict[str, str] | None:
    """The conversation of a handle that has not expired. A fork's turns are another's handles."""
    read = ops.Read(escaped("id", request.segment("id")), ops.PAST_EVERY_EVENT)
    status = await request.hosting.link.do(read)
    return _address(status.agent) if status else None


def _address(agent: str) -> dict[str, str]:
    return {"kind": unescaped(kind_of(agent)), "id": id_in(agent)}


def _conversation(listing: ops.Listing) -> dict[str, object]:
    return {
        **_address(listing.agent),
        "name": readable(listing.agent),
        "state": listing.condition,
        "since": listing.since,
        "turns": listing.turns,
        "running": listing.running,
        "queued": listing.queued,
    }


def _turn(read: Detailed) -> dict[str, object]:
    return {**asdict(stored_turn(read.turn)), "steers": read.steers, "actions": read.actions}


OPERATIONS = [
    Operation("GET", "/", page, access=Access.CONSOLE, is_documented=False),
    Operation("GET", "/console/static/{name}", static, access=Access.CONSOLE, is_documented=False),
    Operation("GET", "/console/api/agents", agents, access=Access.OPERATOR, is_documented=False),
    Operation(
        "GET", "/console/api/turns/{kind}/{id}", turns, access=Access.OPERATOR, is_documented=False
    ),
    Operation("GET", "/console/api/times/{id}", times, access=Access.OPERATOR, is_documented=False),
    Operation("GET", "/console/api/owner/{id}", owner, access=Access.OPERATOR, is_documented=False),
]
