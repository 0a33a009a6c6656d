"""API keys: held so that they cannot be printed, and blanked wherever they turn up."""

import weakref

REDACTED = "[redacted]"

# Shorter values are placeholders such as "dummy", and blanking them would garble ordinary text.
_SHORTEST = 8


class Secret:
    """A value that `redact` blanks for as long as this object lives."""

    __slots__ = ("__weakref__", "_first", "value")

    def __init__(self, value: str) -> None:
        self.value = value
        # Each of a thousand agents may have a model of its own, yet their key is sought only once.
        if (first := _by_value.setdefault(value, self)) is not self:
            self._first = first
        elif len(value) >= _SHORTEST:
            _live.add(weakref.ref(self, _live.discard))

    def __repr__(self) -> str:
        return REDACTED


_live: set[weakref.ref[Secret]] = set()
_by_value: weakref.WeakValueDictionary[str, Secret] = weakref.WeakValueDictionary()


def redact(text: str) -> str:
    """Return `text` without any key that is in use."""
    for reference in tuple(_live):
        if secret := reference():
            text = text.replace(secret.value, REDACTED)
    return text
