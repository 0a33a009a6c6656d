"""The ASGI app: every group of routes, behind one gate.

A request passes the gate (`gate.py`), is matched to an operation (`operations.py`), and is answered
by a handler in `rest.py`, `ag_ui.py`, `mcp.py` or `console`. To add a route, add an `Operation` to
its group. That puts it behind the gate and into the OpenAPI document.
"""

import functools
from collections import defaultdict
from collections.abc import Collection

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from retinue.checks import check_type
from retinue.errors import RetinueError
from retinue.serve import ag_ui, console, mcp, rest
from retinue.serve.gate import Gate, Origins, Token
from retinue.serve.openapi import Json, document_for
from retinue.serve.operations import Operation, Request, Route
from retinue.serve.responses import on_error
from retinue.supervisor import Supervisor


def create_app(s: Supervisor, *, token: str, origins: Collection[str] = ()) -> ASGIApp:
    """An ASGI app over the agents that `s` hosts, for clients that send `token` as a bearer.

    Run it on the trio loop that `s` is open in, as `hypercorn.trio.serve` does. `origins` are the
    sites, such as `"https://example.com"`, whose pages may call `/mcp`.
    """
    check_type("What create_app() serves", s, Supervisor)
    by_path: dict[str, list[Operation]] = defaultdict(list)
    for operation in OPERATIONS:
        by_path[operation.path].append(operation)
    routes = [Route(s, path, operations) for path, operations in by_path.items()]
    app = Starlette(
        routes=routes,
        exception_handlers=dict.fromkeys([RetinueError, HTTPException, Exception], on_error),
    )
    app.router.redirect_slashes = False
    return Gate(app, routes, Token(token), Origins(origins))


async def openapi(request: Request) -> Json:
    """Read this document."""
    return {**_document(), "servers": [{"url": request.http.scope.get("root_path") or "/"}]}


@functools.cache
def _document() -> Json:
    return document_for([each for each in OPERATIONS if each.is_documented])


OPERATIONS = [
    *rest.OPERATIONS,
    *ag_ui.OPERATIONS,
    *mcp.OPERATIONS,
    *console.OPERATIONS,
    Operation("GET", "/openapi.json", openapi, response=Json),
]
