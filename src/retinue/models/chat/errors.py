"""Error bodies in both of OpenAI's protocols, and which of them are worth another attempt."""

import re
from typing import Any

from retinue.messages.failures import ModelFailure
from retinue.messages.text import to_json
from retinue.models.wire.codec import is_transient

# Finish reasons that mean the server failed: OpenRouter's and Mistral's, and DeepSeek's.
BROKEN_FINISHES = ("error", "insufficient_system_resource")

FILTERED = "The provider's content filter blocked the answer."

_NO_QUOTA = {
    "insufficient_quota", "credit_balance_exhausted", "billing_hard_limit_reached",
    "organization_spend_limit_exceeded", "project_spend_limit_exceeded",
    "organization_usage_limit_exceeded", "exceeded_current_quota_error",
}  # fmt: skip
_OVERLOADED = {
    "server_error", "internal_server_error", "service_unavailable", "unavailable_error",
    "overloaded", "overloaded_error", "rate_limit_error", "rate_limit_exceeded", *BROKEN_FINISHES,
    "server_is_overloaded", "too_many_requests",
}  # fmt: skip
_ASKED_WAIT = re.compile(r"try again in (\d+(?:\.\d+)?) ?(ms|s)")


def read_failure(status: int | None, body: Any) -> ModelFailure:
    error = _error_in(body)
    kind = "authentication" if status == 401 else error.get("type") or error.get("code")
    message = error.get("message") or error.get("detail") or _summary(status, body)
    return ModelFailure(_text(message), _text(kind) if kind else None, status, raw=body)


def retry_after(failure: ModelFailure) -> float | None:
    error = _error_in(failure.raw)
    labels = {failure.type or "", str(error.get("code")), str(error.get("status_code"))}
    if labels & _NO_QUOTA:
        return None
    if failure.status is not None:
        return 0 if is_transient(failure.status) else None
    # In mid-stream, the status that the error would have had is often its code.
    statuses = [int(label) for label in labels if len(label) == 3 and label.isdecimal()]
    transient = any(map(is_transient, statuses)) if statuses else labels & _OVERLOADED
    return _asked_wait(failure.message) if transient else None


def _asked_wait(message: str) -> float:
    """An error in mid-stream has no headers, so OpenAI names the wait in its message."""
    found = _ASKED_WAIT.search(message)
    return float(found[1]) / (1000 if found[2] == "ms" else 1) if found else 0


def _error_in(body: Any) -> dict[str, Any]:
    """The error's fields, which may be under `error`, at the top, or in a list of one."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return {}
    error = body.get("error")
    if isinstance(error, dict):
        return error
    return {"message": error, **body}


def _summary(status: int | None, body: Any) -> str:
    start = "The provider reported an error" if status is None else f"HTTP {status}"
    text = _text(body).strip()
    if text.startswith("<"):
        return f"{start}, with a web page in place of an API's answer."
    return f"{start}: {text}" if text else f"{start}."


def _text(value: object) -> str:
    return value if isinstance(value, str) else to_json(value)
