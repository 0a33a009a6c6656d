"""The part of a history that will not change again, as the bytes that a request carries."""

import msgspec

from retinue.messages.text import to_json


class Joined:
    """Items of a JSON array, encoded once and kept end to end, so a request copies one piece."""

    def __init__(self) -> None:
        self._json = bytearray()

    def add(self, *items: object) -> None:
        for item in items:
            if self._json:
                self._json += b","
            self._json += to_json(item).encode()

    def items(self) -> list[msgspec.Raw]:
        """What stands for all of them in a list that is about to be encoded."""
        return [msgspec.Raw(bytes(self._json))] if self._json else []
