"""The console's files. They hold no data, so they need no token."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response

from retinue.serve.operations import Call, Operation
from retinue.serve.refusals import not_found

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
# Not `mimetypes`, which on some Windows machines calls a script plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_FILES = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


async def page(call: Call) -> Response:
    return _response("index.html")


async def static(call: Call) -> Response:
    return _response(call.segment("name"))


def _response(name: str) -> Response:
    if name not in _FILES:
        raise not_found(f"The console has no file {name!r}.")
    return Response(_FILES[name], headers=_HEADERS, media_type=_TYPES.get(PurePath(name).suffix))


OPERATIONS = [
    Operation("GET", "/", page, is_public=True, is_documented=False),
    Operation("GET", "/console/static/{name}", static, is_public=True, is_documented=False),
]
