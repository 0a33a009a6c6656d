"""API keys: held so that they cannot be printed, and blanked wherever they turn up."""

import weakref

REDACTED = "[redacted]"

# Shorter values are placeholders such as "dummy", and blanking them would garble ordinary text.
_SHORTEST = 8


class Secret:
    """A value that `redact` blanks for as long as this object lives."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: str) -> None:
        self.value = value
        if len(value) >= _SHORTEST:
            _live.add(weakref.ref(self, _live.discard))

    def __repr__(self) -> str:
        return REDACTED


_live: set[weakref.ref[Secret]] = set()


def redact(text: str) -> str:
    """Return `text` without any key that is in use."""
    for reference in tuple(_live):
        if secret := reference():
            text = text.replace(secret.value, REDACTED)
    return text
