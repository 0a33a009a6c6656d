"""The bounds of a turn."""

import attrs

from retinue.checks import check_amount, check_count


@attrs.frozen
class Limits:
    """What one turn may do.

    A turn stops after `max_steps` requests, or once a step's input and output reach
    `max_context_tokens`. It is aborted after `timeout` seconds. Delegation goes at most
    `max_depth` levels below this agent. A tool's result is cut at `max_result_chars`.
    Calls past `max_parallel_tools` wait, and invalid output gets `output_retries` more tries.
    """

    max_steps: int = 100
    max_context_tokens: int | None = None
    max_depth: int = 8
    max_parallel_tools: int = 256
    output_retries: int = 1
    timeout: float | None = None
    max_result_chars: int = 400_000

    def __attrs_post_init__(self) -> None:
        for name in ("max_steps", "max_parallel_tools", "max_result_chars"):
            check_count(name, getattr(self, name))
        for name in ("max_depth", "output_retries"):
            check_count(name, getattr(self, name), 0)
        if self.max_context_tokens is not None:
            check_count("max_context_tokens", self.max_context_tokens)
        if self.timeout is not None:
            check_amount("timeout", self.timeout, zero=False)


DEFAULT_LIMITS = Limits()
