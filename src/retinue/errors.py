"""Every error that Retinue raises, and its serialised form.

RetinueError
├── AbortError
│   └── AgentAbortError
├── ToolFatalError
├── ActionError
├── InstructVariableError
├── TaskError
├── ProcessError
│   └── ResultError
├── FailureError
├── DeadlockError
├── MailboxFullError
├── NotRunningError
├── RestartLimitError
└── SuspendedError
"""

import contextlib
import io
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict, Unpack

from retinue.messages.failures import Failure
from retinue.messages.history import Turn
from retinue.messages.parts import Message
from retinue.messages.secrets import REDACTED, is_secret, redact
from retinue.messages.text import clean
from retinue.messages.usage import NO_USAGE, Usage


class _Common(TypedDict, total=False):
    code: str
    id: str | None
    details: Any
    cause: BaseException | None


class RetinueError(Exception):
    """The base of all declared errors. An actor that raises one carries on without a restart."""

    code = "RETINUE_ERROR"
    _logged: tuple[str, ...] = ()  # `to_dict` adds these fields to `details`.

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        id: str | None = None,
        details: Any = None,
        cause: BaseException | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.id = id
        self.details = details
        if cause is not None:
            self.__cause__ = cause

    @property
    def name(self) -> str:
        """The class's name, except that both abort errors say `"AbortError"`."""
        return type(self).__name__

    @property
    def cause(self) -> BaseException | None:
        """The same as `__cause__`."""
        return self.__cause__

    def to_dict(self) -> dict[str, Any]:
        """The error and its causes as JSON data, with no conversation or key. Never raises."""
        return describe(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # The default calls the constructor again, and loses keyword fields and every cause.
        links = []
        for link in causes(self)[1:]:
            links.append(_portable(link))
            if isinstance(link, RetinueError):
                break  # It carries the rest.
        fields = {name: _portable(value) for name, value in vars(self).items()}
        return type(self).__new__, (type(self), *map(_portable, self.args)), (fields, links)

    def __setstate__(self, state: Any) -> None:
        fields, links = state
        vars(self).update(fields)
        for effect, cause in itertools.pairwise([self, *links]):
            effect.__cause__ = cause


class AbortError(RetinueError):
    """A handle was aborted: by `cancel()`, `clear()`, a timeout, a restart or a shutdown.

    For an agent, `messages` is what the turn added, and `partial` the message that was cut short,
    which is not in the history. `usage` is all that was spent.
    """

    code = "ABORTED"
    _logged = ("reason",)

    def __init__(
        self,
        message: str | None = None,
        *,
        reason: object = None,
        messages: Iterable[Message] = (),
        partial: Message | None = None,
        usage: Usage = NO_USAGE,
        **common: Unpack[_Common],
    ) -> None:
        default = "Aborted" if reason is None else f"Aborted: {text_of(reason)}"
        super().__init__(message or default, **common)
        self.reason = reason
        self.messages = tuple(messages)
        self.partial = partial
        self.usage = usage

    @property
    def name(self) -> str:
        return "AbortError"


class AgentAbortError(AbortError):
    """An agent's handle was aborted. `turn` is `None` if the turn never started."""

    def __init__(self, message: str | None = None, *, turn: Turn | None = None, **fields: Any):
        super().__init__(message, **fields)
        self.turn = turn


class ToolFatalError(RetinueError):
    """Raise this in a tool to end the turn, and every turn above it.

    The turn fills in `tool_name`, `messages` and `usage`.
    """

    code = "TOOL_FATAL_ERROR"
    _logged = ("tool_name",)
    _claimed = False  # One object never ends a second turn.

    def __init__(
        self,
        message: str = "Fatal tool error",
        *,
        tool_name: str | None = None,
        messages: Iterable[Message] = (),
        partial: Message | None = None,
        usage: Usage = NO_USAGE,
        **common: Unpack[_Common],
    ) -> None:
        super().__init__(message, **common)
        self.tool_name = tool_name
        self.messages = tuple(messages)
        self.partial = partial
        self.usage = usage


class ActionError(RetinueError):
    """A workflow's `action` gave no result. `error_type` is the name of what it raised, if it did.

    The code is `ACTION_FAILED`, `OUTCOME_UNKNOWN` if the call was cut short and may have had its
    effect, or `RESULT_NOT_STORED` if it returned something that cannot be stored.
    """

    code = "ACTION_FAILED"
    _logged = ("action", "error_type")

    def __init__(
        self,
        message: str,
        *,
        action: str = "",
        error_type: str | None = None,
        **common: Unpack[_Common],
    ) -> None:
        super().__init__(message, **common)
        self.action = action
        self.error_type = error_type


class InstructVariableError(RetinueError):
    """An `Instruct` has `{{names}}` that its inputs lack."""

    code = "INSTRUCT_VARIABLE_ERROR"
    _logged = ("missing_variables",)

    def __init__(
        self,
        message: str | None = None,
        *,
        missing_variables: Iterable[str] = (),
        **common: Unpack[_Common],
    ) -> None:
        self.missing_variables = list(missing_variables)
        default = (
            f"Missing variables: {', '.join(self.missing_variables)}. "
            'Add them to inputs=, or pass vars="optional".'
        )
        super().__init__(message or default, **common)


class TaskError(RetinueError):
    """One of a host's tasks failed. Retinue's core never raises it."""

    code = "TASK_ERROR"
    _logged = ("task_type", "task_index")

    def __init__(
        self,
        message: str,
        *,
        task_type: str | None = None,
        task_index: int | None = None,
        **common: Unpack[_Common],
    ) -> None:
        super().__init__(message, **common)
        self.task_type = task_type
        self.task_index = task_index


class ProcessError(RetinueError):
    """A program that an agent drives could not start, or ended."""

    code = "PROCESS_ERROR"
    _logged: tuple[str, ...] = ("exit_code",)

    def __init__(
        self,
        message: str,
        *,
        exit_code: int | None = None,
        stderr: str | None = None,
        **common: Unpack[_Common],
    ) -> None:
        super().__init__(message, **common)
        self.exit_code = exit_code
        self.stderr = stderr


class ResultError(ProcessError):
    """Claude Code reported that a run failed. A field of the wrong type reads as `None`."""

    code = "RESULT_ERROR"
    _logged = ("exit_code", "subtype", "terminal_reason", "api_error_status", "session_id")

    def __init__(
        self,
        message: str,
        *,
        data: object = None,
        original_error: ProcessError | None = None,
        **fields: Any,
    ) -> None:
        super().__init__(message, **{"cause": original_error, **fields})
        self.original_error = original_error
        self.data: Mapping[str, Any] = data if isinstance(data, Mapping) else {}
        self.subtype = self._string("subtype")
        self.result = self._string("result")
        self.terminal_reason = self._string("terminal_reason")
        self.session_id = self._string("session_id")
        status = self.data.get("api_error_status")
        self.api_error_status = status if type(status) is int else None
        errors = self.data.get("errors")
        listed = errors if isinstance(errors, list | tuple) else [errors]
        self.errors = [item.strip() for item in listed if isinstance(item, str) and item.strip()]

    def _string(self, field: str) -> str | None:
        value = self.data.get(field)
        return value if isinstance(value, str) else None

    @staticmethod
    def error_text(data: object) -> str:
        """The most telling description in a `result` frame."""
        frame = ResultError("", data=data)
        status = frame.api_error_status
        return (
            "; ".join(frame.errors)
            or (frame.result or "").strip()
            or (frame.subtype if frame.subtype != "success" else None)
            or ("unknown error" if status is None else f"API error (HTTP {status})")
        )


class FailureError(RetinueError):
    """`unwrap()` was called on an `Err`, whose error is `failure`."""

    code = "FAILURE"

    def __init__(self, message: str | None = None, *, failure: Failure, **common: Unpack[_Common]):
        common.setdefault("details", {"kind": failure.kind})
        super().__init__(message or failure.message, **common)
        self.failure = failure


class DeadlockError(RetinueError):
    """A wait would never end. Each actor in `cycle` waits for the next, the last for the first."""

    code = "DEADLOCK"
    _logged = ("cycle",)

    def __init__(
        self, message: str | None = None, *, cycle: Iterable[str] = (), **common: Unpack[_Common]
    ) -> None:
        self.cycle = list(cycle)
        default = (
            f"Deadlock: {' -> '.join(self.cycle + self.cycle[:1])}. An actor handles one message "
            "at a time, so one of these must send() without waiting for the result."
        )
        super().__init__(message or default, **common)


class MailboxFullError(RetinueError):
    """`send` found the mailbox at its capacity."""

    code = "MAILBOX_FULL"


class NotRunningError(RetinueError):
    """The actor or supervisor has not started, or has ended."""

    code = "NOT_RUNNING"


class RestartLimitError(RetinueError):
    """An actor crashed more often than its `Restart` allows. The cause is the last crash."""

    code = "RESTART_LIMIT"


class SuspendedError(RetinueError):
    """This process stopped waiting for a stored turn, which its next owner will finish."""

    code = "SUSPENDED"


def error_of_turn(
    error: ToolFatalError,
    tool_name: str | None,
    messages: tuple[Message, ...],
    partial: Message | None,
    usage: Usage,
) -> ToolFatalError:
    """`error`, filled in by the turn that it ends. If it has ended another, this is a new one."""
    if error._claimed:
        error = ToolFatalError(
            error.message, code=error.code, id=error.id, details=error.details, cause=error
        )
    error.tool_name, error._claimed = tool_name, True
    error.messages, error.partial, error.usage = messages, partial, usage
    return error


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions inside any nesting of groups, in order."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def fatal_in(error: BaseException) -> ToolFatalError | None:
    """The first fatal error in any nesting of groups, which a nursery must not hide."""
    return next((leaf for leaf in leaves(error) if isinstance(leaf, ToolFatalError)), None)


def text_of(value: object) -> str:
    """`str(value)` that is safe to log, even if `__str__` is broken."""
    try:
        return redact(clean(str(value)))
    except Exception:
        return f"<{type(value).__name__}>"


_MAX_CAUSES = 200
_MAX_DETAIL_DEPTH = 20
_MAX_DETAIL_CONTAINERS = 10_000


def causes(error: BaseException) -> list[BaseException]:
    """An exception and its causes, each once."""
    chain: dict[int, BaseException] = {}
    link: BaseException | None = error
    while link is not None and id(link) not in chain and len(chain) < _MAX_CAUSES:
        chain[id(link)] = link
        link = link.__cause__
    return list(chain.values())


def describe(error: BaseException) -> dict[str, Any]:
    """Any exception and its chain of causes, as nested JSON data."""
    described: Any = None
    for link in reversed(causes(error)):
        described = _describe_link(link) | {"cause": described}
    return dict(described)


def _describe_link(error: BaseException) -> dict[str, Any]:
    fields = {"name": type(error).__name__, "message": text_of(error)}
    if not isinstance(error, RetinueError):
        return fields | {"code": None, "id": None, "details": None}
    details = getattr(error, "details", None)
    own = {name: getattr(error, name, None) for name in error._logged}
    if details is None:
        details = {name: value for name, value in own.items() if value is not None} or None
    known = {"name": error.name, "code": error.code, "id": getattr(error, "id", None)}
    return fields | dict(_plain(known | {"details": details}, (), itertools.count()))


def plain_data(value: object) -> Any:
    return _plain(value, (), itertools.count())


def _plain(value: object, above: tuple[int, ...], opened: Iterator[int]) -> Any:
    """JSON data passes. Any other object shows only its type: its repr could hold anything."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() <= 1000 else "<int>"
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | BaseException):
        return text_of(value)
    if id(value) not in above and len(above) < _MAX_DETAIL_DEPTH:
        with contextlib.suppress(Exception):  # A container of the user's own may be broken.
            return _opened(value, (*above, id(value)), opened)
    return f"<{type(value).__name__}>"


def _opened(value: object, above: tuple[int, ...], opened: Iterator[int]) -> Any:
    # Counted, because containers that share their contents unfold exponentially.
    if next(opened) < _MAX_DETAIL_CONTAINERS:
        if isinstance(value, Mapping):
            named = ((str(_plain(key, above, opened)), item) for key, item in value.items())
            # Among data, a plain "key" is that of a send or a mapping.
            return {
                name: REDACTED
                if name != "key" and is_secret(name, item)
                else _plain(item, above, opened)
                for name, item in named
            }
        if isinstance(value, list | tuple | set | frozenset):
            return [_plain(item, above, opened) for item in value]
    return f"<{type(value).__name__}>"


def _portable(value: object) -> Any:
    """`value` if pickle can carry it, or else its description, so that the rest survives."""
    buffer = io.BytesIO()
    with contextlib.suppress(Exception):
        _TrialPickler(buffer).dump(value)
        _TrialUnpickler(io.BytesIO(buffer.getvalue())).load()
        return value
    if isinstance(value, BaseException):
        details = {"name": type(value).__name__}
        return RetinueError(text_of(value), code="REMOTE_ERROR", details=details)
    return plain_data(value)


class _TrialPickler(pickle.Pickler):
    """Passes over our own errors. They see to themselves, and may lead back to the one on trial."""

    def persistent_id(self, value: object) -> str | None:
        return "ours" if isinstance(value, RetinueError) else None


class _TrialUnpickler(pickle.Unpickler):
    def persistent_load(self, _: object) -> RetinueError:
        return RetinueError("")
