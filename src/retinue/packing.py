"""Errors as data, so that they cross processes with their class, fields and causes."""

import inspect
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec.structs import replace

from retinue import errors
from retinue.errors import ResultError, RetinueError, causes, plain_data, text_of
from retinue.messages.failures import Failure, ModelFailure
from retinue.messages.history import Turn
from retinue.messages.parts import Message
from retinue.messages.secrets import redact
from retinue.messages.text import from_json, to_json
from retinue.messages.usage import Usage

_CLASSES: dict[str, type[RetinueError]] = {
    name: kind for name, kind in vars(errors).items()
    if inspect.isclass(kind) and issubclass(kind, RetinueError)
}  # fmt: skip

_OF_A_TURN = {"messages": tuple[Message, ...], "partial": Message | None, "usage": Usage}

# The fields that are not plain data. Another class may use these names as it likes.
_TYPED: dict[type[RetinueError], dict[str, Any]] = {
    errors.AgentAbortError: _OF_A_TURN | {"turn": Turn | None},
    errors.AbortError: _OF_A_TURN,
    errors.ToolFatalError: _OF_A_TURN,
    errors.FailureError: {"failure": Failure},
}
_CONVERSATION = {"messages": (), "partial": None, "turn": None}


class PackedError(msgspec.Struct, frozen=True):
    name: str
    fields: dict[str, Any]


Chain: TypeAlias = Annotated[list[PackedError], msgspec.Meta(min_length=1)]


def pack(error: BaseException) -> Chain:
    """The error, then its causes. A cause may be a child's, so it has no conversation (G4)."""
    return [_pack(link, is_cause=link is not error) for link in causes(error)]


def without_messages(chain: Chain) -> Chain:
    """For an error that is stored beside its turn's messages."""
    first, blanks = chain[0], {"messages": (), "turn": None}
    typed = _typed_fields(_CLASSES.get(first.name, RetinueError))
    fields = {name: blank for name, blank in blanks.items() if name in typed}
    return [PackedError(first.name, first.fields | fields), *chain[1:]]


def _pack(error: BaseException, *, is_cause: bool) -> PackedError:
    if not isinstance(error, RetinueError):
        name = type(error).__name__
        error = RetinueError(
            f"{name}: {text_of(error)}", code="REMOTE_ERROR", details={"name": name}
        )
    # A user's subclass may not have called our constructor.
    common = {"message": text_of(error), "code": error.code, "id": None, "details": None}
    typed = _typed_fields(type(error))
    fields = {
        name: value if name in typed else plain_data(value)
        for name, value in (common | vars(error)).items()
        if not name.startswith("__")
    }
    if is_cause:
        fields |= {name: blank for name, blank in _CONVERSATION.items() if name in fields}
    # The other process may lack a user's subclass, which its `code` still tells apart.
    known = next(kind for kind in type(error).__mro__ if kind in _CLASSES.values())
    return PackedError(known.__name__, fields)


def unpack(chain: Chain) -> RetinueError:
    cause = None
    for packed in reversed(chain):
        kind = _CLASSES.get(packed.name, RetinueError)
        error, typed = _blank(kind), _typed_fields(kind)
        for name, value in packed.fields.items():
            if name == "code" or not hasattr(RetinueError, name):  # No field may hide a method.
                vars(error)[name] = _convert(value, typed[name]) if name in typed else value
        error.args = (error.message,)
        if isinstance(error, ResultError):
            error.original_error = cause if isinstance(cause, errors.ProcessError) else None
        error.__cause__, cause = cause, error
    assert cause is not None
    return cause


def _blank(kind: type[RetinueError]) -> RetinueError:
    """An error that has every field of its class, whichever of them the store lacks."""
    message = "The stored error has no message."
    if kind is errors.FailureError:
        return errors.FailureError(failure=ModelFailure(message))
    return kind(message)


def _typed_fields(kind: type[RetinueError]) -> dict[str, Any]:
    return next((_TYPED[base] for base in kind.__mro__ if base in _TYPED), {})


def _convert(value: object, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:  # Whoever raised it gave the field another type.
        return value


def storable_failure(failure: Failure) -> Failure:
    if not isinstance(failure, ModelFailure):
        return failure
    return replace(failure, message=text_of(failure.message), raw=storable_data(failure.raw))


def storable_data(value: object) -> object:
    """The value as JSON data with no key in it. A user's tool or model may have made it."""
    try:
        return from_json(redact(to_json(value)))
    except ValueError:
        return text_of(value)
