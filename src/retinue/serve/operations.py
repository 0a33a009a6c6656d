"""An operation is a route and its description in one, so that the two cannot drift apart."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import unquote

import attrs
import msgspec
from starlette.requests import Request
from starlette.types import ASGIApp

from retinue.durable.address import Address
from retinue.durable.hosting import Hosting
from retinue.durable.names import MAX_LENGTH
from retinue.messages.text import from_json
from retinue.serve.responses import bad_request, json_response, not_found
from retinue.supervisor import Supervisor

T = TypeVar("T")

UNKNOWN_KIND = {404: "The kind is not hosted here."}
FULL_INBOX = {429: "The inbox is full."}

_FIELD = re.compile(r"(?:field `(?P<name>.*?)`)?(?: - at `\$\.?(?P<path>.*)`)?$", re.DOTALL)


@attrs.frozen
class Parameter:
    """A value in the query string or a header. `kind` is a type that msgspec can check."""

    name: str
    place: str
    kind: Any
    description: str


@attrs.frozen
class Call:
    """One request, with readers that refuse bad input."""

    supervisor: Supervisor
    request: Request

    @property
    def hosting(self) -> Hosting:
        return self.supervisor._open_hosting()

    def segment(self, name: str) -> str:
        """A parameter of the path, decoded."""
        try:
            text = unquote(self.request.path_params[name], errors="strict")
        except UnicodeDecodeError:
            raise bad_request(name, f"The {name} in the path is not escaped UTF-8.") from None
        if len(text) > MAX_LENGTH:
            raise bad_request(name, f"The {name} in the path may have {MAX_LENGTH:,} characters.")
        return text

    def kind(self) -> str:
        kind, kinds = self.segment("kind"), self.supervisor._hosted_kinds()
        if kind not in kinds:
            hosted = ", ".join(map(repr, kinds)) or "none"
            raise not_found(f"This server does not host the kind {kind!r}. It hosts: {hosted}.")
        return kind

    def address(self) -> Address:
        return self.supervisor.address(self.kind(), self.segment("id"))

    def parameter(self, wanted: Parameter) -> Any:
        """Its value, or `None` if it is absent or empty."""
        given = self.request.headers if wanted.place == "header" else self.request.query_params
        try:
            text = given.get(wanted.name)
            return msgspec.convert(text, wanted.kind, strict=False) if text else None
        except msgspec.ValidationError as error:
            raise bad_request(wanted.name, f"{wanted.name} is not valid: {error}.") from None

    async def body(self, kind: type[T]) -> T:
        """The JSON body, whatever its Content-Type. An empty one reads as `{}`."""
        try:
            data = from_json((await self.request.body()).decode("utf-8-sig") or "{}", envelope=1)
        except ValueError as error:
            raise bad_request("body", f"The body cannot be read as JSON: {error}.") from None
        try:
            return msgspec.convert(data, kind)
        except msgspec.ValidationError as error:
            found = _FIELD.search(str(error))
            field = ".".join(filter(None, found.group("path", "name"))) if found else ""
            raise bad_request(field or "body", f"The body is not valid: {error}.") from None


@attrs.frozen
class Operation:
    """`handler` returns data to send as JSON, or a response, which may be any ASGI app.

    Its name and docstring go into the OpenAPI document. `body` and `reply` are types, and
    `refusals` says what the statuses that are particular to it mean.
    """

    method: str
    path: str
    handler: Callable[[Call], Awaitable[Any]]
    body: Any = None
    reply: Any = Any
    status: int = 200
    media_type: str = "application/json"
    parameters: tuple[Parameter, ...] = ()
    refusals: Mapping[int, str] = attrs.field(factory=dict)
    is_public: bool = False
    checks_origin: bool = False
    is_documented: bool = True

    async def answer(self, call: Call) -> ASGIApp:
        reply = await self.handler(call)
        response: ASGIApp = reply if callable(reply) else json_response(reply, self.status)
        return response
