"""Restart policy."""

from typing import Literal, TypeAlias

import attrs

from retinue.checks import check_amount, check_choice, check_count

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]


@attrs.frozen
class Restart:
    """Restart a child up to `max_restarts` times `within` so many seconds, and `then` give up.

    The first restart waits `backoff` seconds, and each further one in the window twice as long.
    `"stop"` ends the child alone. `"escalate"` crashes its group, or ends the supervisor.
    """

    max_restarts: int = 3
    within: float = 5.0
    backoff: float = 0.1
    then: Literal["escalate", "stop"] = "escalate"

    def __attrs_post_init__(self) -> None:
        check_count("max_restarts", self.max_restarts, 0)
        check_amount("within", self.within, zero=False)
        check_amount("backoff", self.backoff)
        check_choice("then", self.then, ("escalate", "stop"))
