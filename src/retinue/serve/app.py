"""The ASGI app: a list of operations behind one gate."""

from collections import defaultdict
from collections.abc import Collection

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import ASGIApp

from retinue.checks import check_type
from retinue.errors import RetinueError
from retinue.serve import ag_ui, console, mcp, openapi, rest
from retinue.serve.gate import Gate, Origins, Token
from retinue.serve.operations import Call, Operation
from retinue.serve.responses import on_error
from retinue.supervisor import Supervisor


def create_app(s: Supervisor, *, token: str, origins: Collection[str] = ()) -> ASGIApp:
    """An ASGI app over the agents that `s` hosts, for clients that send `token` as a bearer.

    Run it on the trio loop that `s` is open in, as `hypercorn.trio.serve` does. `origins` are the
    sites, such as `"https://example.com"`, whose pages may call `/mcp`.
    """
    check_type("What create_app() serves", s, Supervisor)
    operations = [
        *rest.OPERATIONS,
        *ag_ui.OPERATIONS,
        *mcp.OPERATIONS,
        *console.OPERATIONS,
    ]
    operations.append(openapi.operation(operations))
    app = Starlette(
        routes=_routes(s, operations),
        exception_handlers=dict.fromkeys([RetinueError, HTTPException, Exception], on_error),
    )
    app.router.redirect_slashes = False
    public = _routes(s, [each for each in operations if each.is_public])
    checking_origin = _routes(s, [each for each in operations if each.checks_origin])
    return Gate(app, Token(token), public, Origins(origins), checking_origin)


def _routes(s: Supervisor, operations: list[Operation]) -> list[Route]:
    """One route a path, so that a 405 lists all of the path's methods."""
    by_path: dict[str, dict[str, Operation]] = defaultdict(dict)
    for operation in operations:
        by_path[operation.path][operation.method] = operation
    return [_route(s, path, by_method) for path, by_method in by_path.items()]


def _route(s: Supervisor, path: str, by_method: dict[str, Operation]) -> Route:
    async def endpoint(request: Request) -> ASGIApp:
        operation = by_method["GET" if request.method == "HEAD" else request.method]
        return await operation.answer(Call(s, request))

    return Route(path, endpoint, methods=list(by_method))
