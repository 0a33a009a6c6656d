"""What a turn gives."""

from typing import Generic, Literal, NoReturn, TypeAlias, TypeVar

import msgspec

from retinue.errors import FailureError
from retinue.messages.failures import Failure
from retinue.messages.turn import StopReason, Turn
from retinue.messages.usage import Usage

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Ok(msgspec.Struct, Generic[T_co], frozen=True, tag="ok"):
    """A turn's answer. `stopped` says why the turn ended early, if it did."""

    response: T_co
    stopped: StopReason | None
    usage: Usage
    turn: Turn
    ok: Literal[True] = True

    def unwrap(self) -> T_co:
        """Return the response."""
        return self.response


class Err(msgspec.Struct, frozen=True, tag="err"):
    """A turn that failed in an expected way. The agent can be sent to again."""

    error: Failure
    usage: Usage
    turn: Turn
    ok: Literal[False] = False

    def unwrap(self) -> NoReturn:
        """Raise `FailureError`."""
        raise FailureError(failure=self.error)


Result: TypeAlias = Ok[T] | Err
"""What a turn gives. `if result.ok:` tells the two apart, for a type checker too."""
