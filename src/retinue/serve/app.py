"""The ASGI app: every group of routes, behind one gate.

A request passes the gate (`gate.py`), is matched to an operation (`operations.py`), and is answered
by a handler in one of the groups that are listed at the end. To add a route, add an `Operation` to
its group. That puts it behind the gate and into the OpenAPI document.
"""

import functools
from collections import defaultdict
from collections.abc import Collection

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from retinue.checks import check_type, invalid, shown
from retinue.serve import (
    ag_ui,
    ai_sdk,
    budgets,
    console,
    conversations,
    mcp,
    metrics,
    rest,
    waits,
    workflows,
)
from retinue.serve.gate import PREFIX, Authorize, Gate, Origins, Token
from retinue.serve.openapi import Json, document_for
from retinue.serve.operations import Operation, Request, Route
from retinue.serve.responses import on_error
from retinue.supervisor import Supervisor


def create_app(
    s: Supervisor,
    *,
    token: str | None = None,
    authorize: Authorize | None = None,
    origins: Collection[str] = (),
) -> ASGIApp:
    """An ASGI app over the agents that `s` hosts. It needs `token`, `authorize` or both.

    A client that sends `token` as a bearer is an operator. `authorize` is given each other
    Starlette request, and returns its `Caller`, or `None` to refuse it. `origins` are the sites,
    such as `"https://example.com"`, whose pages may call `/mcp`.

    Serve it on the loop that opens `s`, asyncio's or trio's. While `s` is not open, it gives 503.
    """
    check_type("What create_app() serves", s, Supervisor)
    if token is None and authorize is None:
        raise invalid("create_app() needs token=, authorize= or both, to know who may call it.")
    if not (authorize is None or callable(authorize)):
        raise invalid(
            f"authorize is a function from a request to a Caller, not {shown(authorize)}."
        )
    by_path: dict[str, list[Operation]] = defaultdict(list)
    for operation in OPERATIONS:
        by_path[operation.path].append(operation)
    routes = [Route(s, path, operations) for path, operations in by_path.items()]
    app = Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys([HTTPException, Exception], on_error),
    )
    app.router.redirect_slashes = False
    return Gate(
        s, app, routes, None if token is None else Token(token), authorize, Origins(origins)
    )


async def openapi(request: Request) -> Json:
    """Read this document."""
    return {**_document(), "servers": [{"url": request.http.scope[PREFIX] or "/"}]}


@functools.cache
def _document() -> Json:
    return document_for([each for each in OPERATIONS if each.is_documented])


OPERATIONS = [
    *rest.OPERATIONS,
    *waits.OPERATIONS,
    *workflows.OPERATIONS,
    *conversations.OPERATIONS,
    *budgets.OPERATIONS,
    *metrics.OPERATIONS,
    *ag_ui.OPERATIONS,
    *ai_sdk.OPERATIONS,
    *mcp.OPERATIONS,
    *console.OPERATIONS,
    Operation("GET", "/openapi.json", openapi, response=Json),
]
