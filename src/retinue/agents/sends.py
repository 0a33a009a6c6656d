"""What goes into an agent's mailbox, checked before it is queued, and what comes back."""

from collections.abc import Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Never,
    NoReturn,
    TypeAlias,
    TypedDict,
    TypeVar,
)

import msgspec

from retinue.agents.actions import Left
from retinue.agents.budgets import Budget, Meters, checked_budget
from retinue.agents.instruct import Instruct, parts_of
from retinue.agents.journal import NO_JOURNAL, Journal
from retinue.agents.output import Output, output_for
from retinue.checks import check_type, invalid, json_object
from retinue.errors import FailureError
from retinue.messages.failures import Failure
from retinue.messages.history import StopReason, Turn, checked
from retinue.messages.parts import File, Message, Text, text_for
from retinue.messages.text import clean, is_finite, taken_apart
from retinue.messages.tools import ToolSpec
from retinue.messages.usage import Usage
from retinue.models.model import ModelOptions

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

InputForm: TypeAlias = Literal["text", "json", "lossy"]
"""What a send's message is. Lossy JSON has `null` where the value had NaN or infinity."""

GO_ON = "Go on from where you stopped."
NO_INPUT = Message("user", (Text("null"),))


class SendOptions(TypedDict, total=False):
    context: Mapping[str, Any] | None
    budget: Budget | None
    options: ModelOptions | None


class Send(msgspec.Struct, frozen=True):
    """The request for one turn. Its journal can lead back to it, so it cannot have `gc=False`."""

    message: Message
    output: Output | None
    context: dict[str, Any] | None = None
    budget: Budget | None = None
    options: ModelOptions | None = None
    meters: Meters = ()
    """Those of the budgets above it that its job cannot inherit, such as a subagent tool's."""
    depth_left: int | None = None
    journal: Journal = NO_JOURNAL
    wants_text: bool = False
    """Whether `output=str` was given, so that the agent's own `output` does not apply."""
    repeats: tuple[int, int] | None = None
    """The slice of the history that an earlier try at this send added."""
    goes_on: bool = False
    """Whether it retries a failed turn. Then `message` is used only if the model spoke last."""
    tools: tuple[ToolSpec, ...] = ()
    """Those that a front end has declared, and runs itself."""
    form: InputForm = "text"
    left: Left | None = None
    """The run that it goes on from."""


def make_send(
    input: object,
    output: object,
    takes_none: bool = False,
    /,
    *,
    context: Mapping[str, Any] | None = None,
    budget: Budget | None = None,
    options: ModelOptions | None = None,
    **unknown: object,
) -> Send:
    if timed := unknown.keys() & {"delay", "at"}:
        raise TypeError(f"Only send() to an address takes {min(timed)!r}. See Supervisor.address.")
    if unknown:
        known = ", ".join(["output", *SendOptions.__annotations__])
        raise TypeError(f"A send has no option {min(unknown)!r}. Its options are: {known}.")
    if options is not None:
        check_type("options", options, ModelOptions)
    own_context = None if context is None else json_object("context", context)
    message = NO_INPUT if input is None and takes_none else user_message(input)
    return Send(
        message, output_for(output), own_context, checked_budget(budget), options,
        wants_text=output is str, form=form_of(input, message),
    )  # fmt: skip


def form_of(input: object, message: Message) -> InputForm:
    if isinstance(input, (str, Text, Instruct)):
        return "text"
    return "lossy" if "null" in message.text and not is_finite(taken_apart(input)[0]) else "json"


def user_message(input: object) -> Message:
    if isinstance(input, str):
        return Message("user", (Text(clean(input)),))
    items = input if isinstance(input, list | tuple) else ()
    is_mixed = any(isinstance(item, File | Instruct) for item in items)
    try:
        parts = [part for item in (items if is_mixed else [input]) for part in _parts(item)]
    except ValueError as error:
        raise invalid(
            "The input must be a str, a File, an Instruct, a Struct or a list of those, "
            f"but {error}."
        ) from None
    return Message("user", tuple(parts))


def _parts(item: object) -> tuple[Text | File, ...]:
    if isinstance(item, File):
        return (item,)
    if isinstance(item, Text):
        return (Text(clean(item.text)),)
    if isinstance(item, Instruct):
        return parts_of(item)
    if item is None or isinstance(item, bytes):
        raise ValueError(f"it has a value of type {type(item).__name__}")
    files: list[File] = []
    return Text(text_for(item, files)), *files


def valid_history(history: Any) -> tuple[Message, ...]:
    try:
        return checked(history) if history != () else ()
    except ValueError as error:
        raise invalid(f"The history is not valid: {error}.") from None


# Mypy tells `Ok` from `Err` by `if result.ok:`, but pyright narrows by no attribute's truth. So for
# pyright alone, each has the other's fields with the empty type, and `result.response` is a `T`.
# Mypy takes this name to be true.
MYPY = False


class Ok(msgspec.Struct, Generic[T_co], frozen=True, tag="ok"):
    """A turn's answer. `stopped` says why the turn ended early, if it did."""

    response: T_co
    stopped: StopReason | None
    usage: Usage
    turn: Turn
    ok: Literal[True] = True

    if TYPE_CHECKING and not MYPY:

        @property
        def error(self) -> Never: ...

    def unwrap(self) -> T_co:
        """Return the response."""
        return self.response


class Err(msgspec.Struct, frozen=True, tag="err"):
    """A turn that failed in an expected way. The agent can be sent to again."""

    error: Failure
    usage: Usage
    turn: Turn
    ok: Literal[False] = False

    if TYPE_CHECKING and not MYPY:

        @property
        def response(self) -> Never: ...
        @property
        def stopped(self) -> Never: ...

    def unwrap(self) -> NoReturn:
        """Raise `FailureError`."""
        raise FailureError(failure=self.error)


Result: TypeAlias = Ok[T] | Err
"""What a turn gives. `if result.ok:` tells the two apart, for a type checker too."""
