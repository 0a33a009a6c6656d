"""`/metrics`: each kind's load in the whole store, in Prometheus's text format."""

from collections.abc import Iterator

import trio
from starlette.responses import Response

from retinue.durable.names import unescaped
from retinue.pauses import Patience
from retinue.serve.operations import Access, Operation, Request
from retinue.serve.responses import Refused
from retinue.stores import ops

TIMEOUT = 8.0  # Prometheus gives a scrape ten seconds, and should get to hear why it failed.

_FIRING_SECONDS = 2.0
_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_STATES = ("queued", "running", "waiting", "failed")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


async def metrics(request: Request) -> Response:
    """Read each kind's turns by state, and the age of its oldest queued send, for Prometheus."""
    with Patience(TIMEOUT):
        # With no worker running, nothing else would queue the work whose time has come.
        link, enough = request.hosting.link, trio.current_time() + _FIRING_SECONDS
        while await link.do(ops.Fire()) == 0 and trio.current_time() < enough:
            pass
        measured = await link.do(ops.Measure())
        loads = {kind: ops.Load(kind) for kind in request.kinds()}
        loads |= {unescaped(load.kind): load for load in measured}
        return Response("".join(_lines(loads)), headers=_HEADERS, media_type=_MEDIA_TYPE)
    raise Refused(f"The store gave no answer in {TIMEOUT:g} seconds.", code="STORE_UNAVAILABLE")


def _lines(loads: dict[str, ops.Load]) -> Iterator[str]:
    labelled = [(_label(kind), loads[kind]) for kind in sorted(loads)]
    yield from _gauge("retinue_turns", "Turns in the store. A failed one counts until it expires.")
    for kind, load in labelled:
        for state in _STATES:
            yield f'retinue_turns{{kind="{kind}",state="{state}"}} {getattr(load, state)}\n'
    yield from _gauge("retinue_oldest_queued_seconds", "The age of the oldest queued send, or 0.")
    for kind, load in labelled:
        yield f'retinue_oldest_queued_seconds{{kind="{kind}"}} {load.oldest:.3f}\n'


def _gauge(name: str, meaning: str) -> Iterator[str]:
    yield f"# HELP {name} {meaning}\n"
    yield f"# TYPE {name} gauge\n"


def _label(kind: str) -> str:
    """One label that is not valid UTF-8 would fail the whole scrape."""
    return kind.encode(errors="backslashreplace").decode().translate(_ESCAPES)


OPERATIONS = [
    Operation(
        "GET", "/metrics", metrics, response=str, media_type="text/plain", access=Access.OPERATOR
    )
]
