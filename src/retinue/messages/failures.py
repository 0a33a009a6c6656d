"""The three expected ways for a turn to fail. They are values, and are never raised."""

import re
from typing import Any, ClassVar, Literal, TypeAlias

import msgspec

from retinue.messages.history import StopReason
from retinue.messages.usage import NO_USAGE, Usage

_OVERFLOW = re.compile(
    r"context[_ ](length|size|window)|prompt is too long|input token count.{0,40} exceeds"
    r"|maximum prompt length|too large for model|request_too_large|input is too long"
    r"|prompt too long|exceeds? (the )?context limit|maximum model length|model token limit"
    r"|reduce the length of the messages|input tokens exceed|too many input tokens"
    r"|range of input length|string_above_max_length|payload size exceeds|input too long"
    r"|maximum (input length|context limit)|`inputs` tokens \+",
    re.IGNORECASE,
)


class ModelFailure(msgspec.Struct, frozen=True, tag_field="kind", tag="model"):
    """The provider gave an error, or could not be reached.

    `type` is `"authentication"` or the provider's own word. `status` is set only for an HTTP
    error response. `raw` is the provider's error body. `retryable` says that the same request may
    work later, which a `status` of 408, 429 or 5xx says too.
    """

    kind: ClassVar[Literal["model"]] = "model"
    message: str
    type: str | None = None
    status: int | None = None
    usage: Usage = NO_USAGE
    raw: Any = None
    retryable: bool = False


class RefusalFailure(msgspec.Struct, frozen=True, tag_field="kind", tag="refusal"):
    """The provider declined the request or blocked its output.

    The model's own words are in `text` alone, because `message` reaches parents and logs (G4).
    """

    kind: ClassVar[Literal["refusal"]] = "refusal"
    message: str = "The model refused the request."
    text: str | None = None
    category: str | None = None


class ParseFailure(msgspec.Struct, frozen=True, tag_field="kind", tag="parse"):
    """The model's `text` is not of the type that was asked for, because of `cause`.

    `stopped` says why, if the turn ended before the model could give a valid one.
    """

    kind: ClassVar[Literal["parse"]] = "parse"
    message: str
    cause: str = ""
    text: str = ""
    stopped: StopReason | None = None


Failure: TypeAlias = ModelFailure | RefusalFailure | ParseFailure


def is_oversized(failure: ModelFailure) -> bool:
    """OpenAI calls it a rate limit when one request alone is over the limit. No wait helps."""
    return "tokens must be reduced" in failure.message


def is_transient(status: int) -> bool:
    """Whether an HTTP status says that the same request may work later."""
    return status in (408, 429) or 500 <= status < 600


def is_retryable(failure: Failure) -> bool:
    if not isinstance(failure, ModelFailure):
        return False
    if is_oversized(failure):
        return False
    return failure.retryable or (isinstance(failure.status, int) and is_transient(failure.status))


def is_overflow(failure: Failure) -> bool:
    """Whether a provider said that the history does not fit. Each has its own words for that."""
    if not isinstance(failure, ModelFailure) or failure.status in (401, 403):
        return False
    if failure.status == 429:
        return is_oversized(failure)
    said = f"{failure.type} {failure.message} {failure.raw}"
    return failure.status == 413 or is_oversized(failure) or bool(_OVERFLOW.search(said))
