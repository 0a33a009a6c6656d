"""What a model is told of a tool call's outcome. Of a child, that is its output alone (G4)."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs
import msgspec

from retinue.agents.sends import Err, Ok
from retinue.checks import check_type
from retinue.errors import AbortError, FailureError, leaves, text_of
from retinue.messages.failures import Failure, ModelFailure
from retinue.messages.parts import File, ToolCall, ToolResult, text_for
from retinue.messages.secrets import redact
from retinue.messages.text import from_json, shorten, to_json
from retinue.tools.tool import CallFailed

AGENT_FAILED = "The agent failed"

_SCALARS = {str, int, float, bool, type(None)}


def result_for(call: ToolCall, value: object, limit: int) -> ToolResult:
    """The result for what a tool returned: a string as it is, files apart, the rest as JSON."""
    try:
        text, failed, files = shown_value(value)
    except (ValueError, RecursionError) as error:
        raise CallFailed(f"The call ran, but its result cannot be shown: {error}") from None
    return ToolResult(call.id, call.name, shorten(text, limit), failed, files)


def shown_value(value: object) -> tuple[str, bool, tuple[File, ...]]:
    """Its text, whether it is a failure, and its files. Raises if it is not JSON."""
    failed = False
    files: list[File] = []
    if type(value) not in _SCALARS:
        value, failed = _unwrapped(value, files)
    return redact(text_for(value, files)), failed, tuple(files)


def _unwrapped(value: object, files: list[File]) -> tuple[Any, bool]:
    """What to show of a value, and whether it is a failure."""
    if not isinstance(value, ToolResult):
        return _plain(value, files), isinstance(value, Err)
    check_type("A result's content", value.content, str)  # A hook may have made it.
    files += [file for file in value.files if isinstance(file, File)]
    return value.content, bool(value.is_error)


def _plain(value: object, files: list[File]) -> Any:
    """Take out the children's conversations, however a tool has collected them."""
    if value is None or isinstance(value, (str, int, float, File)):
        return value
    if isinstance(value, Ok):
        return _output_of(value, files)
    if isinstance(value, list | tuple):
        items = [_plain(item, files) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        return {key: _plain(item, files) for key, item in value.items()}
    if isinstance(value, Err):
        return _failure_text(value.error)
    fields = {name: getattr(value, name) for name in _field_names(value)}
    plain = _plain(fields, files)
    return value if plain == fields else plain


def _output_of(result: Ok[Any], files: list[File]) -> Any:
    output = _plain(result.response, files)
    if result.stopped is None:
        return output
    text = text_for(output, files)
    return f"{text}\n[The agent stopped early: {result.stopped}.]".lstrip()


def _field_names(value: Any) -> Iterable[str]:
    if attrs.has(type(value)):
        return attrs.fields_dict(type(value))
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return getattr(value, "__struct_fields__", ())


def batch_result(results: list[ToolResult]) -> ToolResult:
    """The results of a batch's items, as one."""
    outcomes = [
        {"ok": False, "error": r.content} if r.is_error else {"ok": True, "result": _nested(r)}
        for r in results
    ]
    return ToolResult("", "", to_json(outcomes), False, tuple(f for r in results for f in r.files))


def _nested(result: ToolResult) -> str | msgspec.Raw:
    """A JSON object or array goes in as it is, so that its quotes are not escaped."""
    if result.content.startswith(("{", "[")):
        with suppress(ValueError):
            from_json(result.content)
            return msgspec.Raw(result.content.encode())
    return result.content


def _failure_text(failure: Failure) -> str:
    return f"{AGENT_FAILED} ({_kind(failure)}): {failure.message}"


def _kind(failure: Failure) -> str:
    if isinstance(failure, ModelFailure):
        status = f"HTTP {failure.status}" if failure.status else None
        return ", ".join(filter(None, ["model failure", failure.type, status]))
    return "refusal" if failure.kind == "refusal" else "parse failure"


def error_text(error: BaseException) -> str:
    """The content of the error result for what a tool raised."""
    return "\n".join(map(_leaf_text, leaves(error)))


def _leaf_text(error: BaseException) -> str:
    if isinstance(error, FailureError):
        return text_of(_failure_text(error.failure))
    if isinstance(error, CallFailed | AbortError):
        return text_of(error)
    return f"{type(error).__name__}: {text_of(error)}"
