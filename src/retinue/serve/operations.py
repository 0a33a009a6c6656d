"""What a group of routes is written with: operations, and the request that a handler reads.

An operation is a handler and its description in one. The router, the gate and the OpenAPI document
are all made from the same operations, so they cannot drift apart.
"""

import enum
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

import attrs
import msgspec
import starlette.requests
import starlette.routing
from starlette.types import ASGIApp

from retinue.durable.address import Address
from retinue.durable.hosting import Hosting
from retinue.durable.names import MAX_LENGTH
from retinue.messages.text import from_json
from retinue.serve.responses import bad_request, json_response, not_found
from retinue.supervisor import Supervisor, hosted_kinds, hosting_of

T = TypeVar("T")

UNKNOWN_KIND = {404: "The kind is not hosted here."}
FULL_INBOX = {429: "The inbox is full."}

# This finds the field that one of msgspec's errors is about.
_FIELD = re.compile(r"(?:field `(?P<name>.*?)`)?(?: - at `\$\.?(?P<path>.*)`)?$", re.DOTALL)


class Access(enum.Enum):
    """What the gate asks of a request."""

    PUBLIC = enum.auto()
    TOKEN = enum.auto()
    TOKEN_AND_ORIGIN = enum.auto()
    """The request needs the token, and may not come from the page of another site."""


@attrs.frozen
class Parameter:
    """A value in the query string or a header. `type` is one that msgspec can check."""

    name: str
    place: Literal["query", "header"]
    type: Any
    description: str


@attrs.frozen
class Request:
    """A request that has passed the gate. Its methods read it, and refuse bad input by name."""

    supervisor: Supervisor
    http: starlette.requests.Request

    @property
    def hosting(self) -> Hosting:
        return hosting_of(self.supervisor)

    def segment(self, name: str) -> str:
        """A parameter of the path, decoded."""
        try:
            text = unquote(self.http.path_params[name], errors="strict")
        except UnicodeDecodeError:
            raise bad_request(name, f"The {name} in the path is not escaped UTF-8.") from None
        if len(text) > MAX_LENGTH:
            raise bad_request(name, f"The {name} in the path may have {MAX_LENGTH:,} characters.")
        return text

    def kind(self) -> str:
        """The kind in the path, which this process must host."""
        kind, kinds = self.segment("kind"), hosted_kinds(self.supervisor)
        if kind not in kinds:
            hosted = ", ".join(map(repr, kinds)) or "none"
            raise not_found(f"This server does not host the kind {kind!r}. It hosts: {hosted}.")
        return kind

    def address(self) -> Address:
        """The conversation that the path names."""
        return self.supervisor.address(self.kind(), self.segment("id"))

    def parameter(self, wanted: Parameter) -> Any:
        """The parameter's value, or `None` if it is absent or empty."""
        given = self.http.headers if wanted.place == "header" else self.http.query_params
        try:
            text = given.get(wanted.name)
            return msgspec.convert(text, wanted.type, strict=False) if text else None
        except msgspec.ValidationError as error:
            raise bad_request(wanted.name, f"{wanted.name} is not valid: {error}.") from None

    async def body(self, body_type: type[T]) -> T:
        """The JSON body, whatever its Content-Type. An empty one reads as `{}`."""
        try:
            data = from_json((await self.http.body()).decode("utf-8-sig") or "{}", envelope=1)
        except ValueError as error:
            raise bad_request("body", f"The body cannot be read as JSON: {error}.") from None
        try:
            return msgspec.convert(data, body_type)
        except msgspec.ValidationError as error:
            found = _FIELD.search(str(error))
            field = ".".join(filter(None, found.group("path", "name"))) if found else ""
            raise bad_request(field or "body", f"The body is not valid: {error}.") from None


@attrs.frozen
class Operation:
    """One method of one path.

    `handler` returns data to send as JSON, or else a response, which may be any ASGI app. Its name
    and docstring go into the OpenAPI document, as do those of the types `body` and `response`.
    `refusals` says what the statuses that are particular to this operation mean.
    """

    method: str
    path: str
    handler: Callable[[Request], Awaitable[Any]]
    body: Any = None
    response: Any = Any
    status: int = 200
    media_type: str = "application/json"
    parameters: tuple[Parameter, ...] = ()
    refusals: Mapping[int, str] = attrs.field(factory=dict)
    access: Access = Access.TOKEN
    is_documented: bool = True


class Route(starlette.routing.Route):
    """All the operations of one path. They share a route so that a 405 can list their methods."""

    def __init__(self, supervisor: Supervisor, path: str, operations: list[Operation]) -> None:
        self._supervisor = supervisor
        self._by_method = {each.method: each for each in operations}
        # The gate goes by the path alone, so its operations must agree.
        [self.access] = {each.access for each in operations}
        super().__init__(path, self._answer, methods=list(self._by_method))

    async def _answer(self, http: starlette.requests.Request) -> ASGIApp:
        operation = self._by_method["GET" if http.method == "HEAD" else http.method]
        value = await operation.handler(Request(self._supervisor, http))
        response: ASGIApp = value if callable(value) else json_response(value, operation.status)
        return response
