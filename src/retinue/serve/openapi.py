"""The OpenAPI document, made from the operations and the types that they read and write."""

import inspect
import re
from importlib.metadata import version
from typing import Any, TypeAlias

import msgspec

from retinue.durable.names import MAX_LENGTH
from retinue.serve.exchange import MAX_BODY, MAX_VALUES
from retinue.serve.operations import Access, Operation
from retinue.serve.responses import EVENT_STREAM, Refusal

Json: TypeAlias = dict[str, Any]

_COMMON_REFUSALS = {
    400: "The request is malformed. `error.details.field` says where.",
    401: "The token, or what the application signs in with, is missing or wrong.",
    408: "The body came too slowly.",
    413: f"The body has over {MAX_BODY >> 20} MiB, or {MAX_VALUES:,} commas and opening brackets.",
    503: "The store is unavailable, or the supervisor is shutting down.",
}
_SEGMENT = {"type": "string", "minLength": 1, "maxLength": MAX_LENGTH}


def document_for(operations: list[Operation]) -> Json:
    """All of the document but `servers`, which depends on where the app is mounted."""
    types = [Refusal, *(t for each in operations for t in (each.body, each.response) if t)]
    references, components = msgspec.json.schema_components(
        types,
        ref_template="#/components/schemas/{name}",
        schema_hook=lambda _: {"description": "Any JSON."},
    )
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Json] = {}
    for each in operations:
        paths.setdefault(each.path, {})[each.method.lower()] = _describe(each, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Retinue", "version": version("retinue")},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _describe(operation: Operation, schemas: dict[Any, Json]) -> Json:
    described: Json = {
        "operationId": operation.handler.__name__,
        "summary": inspect.getdoc(operation.handler) or "",
        "parameters": _parameters(operation),
        "responses": _responses(operation, schemas),
    }
    if operation.body is not None:
        fields = msgspec.structs.fields(operation.body)
        described["requestBody"] = {
            "required": any(field.required for field in fields),
            "content": {"application/json": {"schema": schemas[operation.body]}},
        }
    if operation.access is Access.PUBLIC:
        described["security"] = []
    return described


def _parameters(operation: Operation) -> list[Json]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": _SEGMENT}
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    return in_path + [
        {
            "name": each.name,
            "in": each.place,
            "description": each.description,
            "schema": msgspec.json.schema(each.type),
        }
        for each in operation.parameters
    ]


def _responses(operation: Operation, schemas: dict[Any, Json]) -> Json:
    body = schemas[operation.response]
    if operation.media_type == EVENT_STREAM:
        data = {"type": "string", "contentMediaType": "application/json", "contentSchema": body}
        data = body if operation.response is str else data  # Then not every event is JSON.
        body = {"type": "object", "properties": {"id": {"type": "string"}, "data": data}}
    success: Json = {"description": "Success.", "content": {operation.media_type: {"schema": body}}}
    for name, meaning in operation.headers.items():
        header = {"description": meaning, "schema": {"type": "string"}}
        success.setdefault("headers", {})[name] = header
    refusal = {"application/json": {"schema": schemas[Refusal]}}
    refusals = {**_COMMON_REFUSALS, **operation.refusals}
    if operation.access is Access.OPERATOR:
        refusals[403] = "The caller is not an operator."
    if operation.method != "GET":
        refusals[415] = "The app has `authorize`, and the Content-Type is not application/json."
    return {str(operation.status): success} | {
        str(status): {"description": meaning} | ({"content": refusal} if status >= 400 else {})
        for status, meaning in sorted(refusals.items())
        if not (status == 401 and operation.access is Access.PUBLIC)
    }
