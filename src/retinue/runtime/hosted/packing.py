"""Errors as data, so that they cross processes with their class, fields and causes."""

import inspect
from typing import Any

import msgspec

from retinue import errors
from retinue.errors import ResultError, RetinueError, causes, plain_data, text_of
from retinue.messages.failures import Failure
from retinue.messages.parts import Message
from retinue.messages.turn import Turn
from retinue.messages.usage import Usage

_CLASSES: dict[str, type[RetinueError]] = {
    name: kind for name, kind in vars(errors).items()
    if inspect.isclass(kind) and issubclass(kind, RetinueError)
}  # fmt: skip

_TYPED: dict[str, Any] = {
    "messages": tuple[Message, ...],
    "partial": Message | None,
    "turn": Turn | None,
    "usage": Usage,
    "failure": Failure,
}
_CONVERSATION = {"messages": (), "partial": None, "turn": None}


class PackedError(msgspec.Struct, frozen=True):
    name: str
    fields: dict[str, Any]


def pack(error: BaseException) -> list[PackedError]:
    """The error, then its causes. A cause may be a child's, so it has no conversation (G4)."""
    return [_pack(link, is_cause=link is not error) for link in causes(error)]


def _pack(error: BaseException, *, is_cause: bool) -> PackedError:
    if not isinstance(error, RetinueError):
        name = type(error).__name__
        error = RetinueError(
            f"{name}: {text_of(error)}", code="REMOTE_ERROR", details={"name": name}
        )
    fields = {
        name: value if name in _TYPED else plain_data(value)
        for name, value in vars(error).items()
        if not name.startswith("__")
    }
    if is_cause:
        fields |= {name: blank for name, blank in _CONVERSATION.items() if name in fields}
    # The other process may lack a user's subclass, which its `code` still tells apart.
    known = next(kind for kind in type(error).__mro__ if kind in _CLASSES.values())
    return PackedError(known.__name__, fields)


def unpack(chain: list[PackedError]) -> RetinueError:
    cause = None
    for packed in reversed(chain):
        kind = _CLASSES.get(packed.name, RetinueError)
        error = kind.__new__(kind, packed.fields.get("message"))
        for name, value in packed.fields.items():
            vars(error)[name] = msgspec.convert(value, _TYPED[name]) if name in _TYPED else value
        if isinstance(error, ResultError):
            error.original_error = cause if isinstance(cause, errors.ProcessError) else None
        error.__cause__, cause = cause, error
    assert cause is not None
    return cause
