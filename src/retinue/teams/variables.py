"""`${VARIABLE}` in settings, so that a team file need hold no secret."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from retinue.messages.secrets import Secret
from retinue.teams.places import Place

_USE = re.compile(r"\$\$\{|\$\{(?:(?P<name>\w+)(?::-(?P<default>[^{}]*))?\})?", re.ASCII)
_SECRET_NAME = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIAL)S?(_|$)|(^|_)(PASS|PAT|AUTH)$", re.IGNORECASE
)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/@]+)@")


def is_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


class Variables:
    """While this lives, the secrets that it has filled in are blanked wherever they turn up."""

    def __init__(self) -> None:
        self._secrets: dict[str, Secret] = {}  # by value
        self._suspects: list[Secret] = []

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A mistake shows no variable's value. Later, one such as a folder must be legible."""
        try:
            yield
        finally:
            self._suspects.clear()

    def fill(self, value: Any, place: Place) -> Any:
        if isinstance(value, str):
            return _USE.sub(lambda use: self._value_of(use, place), value)
        if isinstance(value, dict):
            return {key: self.fill(item, place / key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item, place / index) for index, item in enumerate(value)]
        return value

    def _value_of(self, use: re.Match[str], place: Place) -> str:
        if use[0] == "$${":
            return "${"
        if (name := use["name"]) is None:
            raise place.error("Write ${NAME} or ${NAME:-default}, or $${ for those characters.")
        if value := os.environ.get(name):
            self._suspects.append(Secret(value))
            is_key = is_secret(name) or is_secret(str(place.keys[-1])) or "headers" in place.keys
            for secret in [value.strip()] if is_key else _URL_PASSWORD.findall(value):
                self._secrets[secret] = Secret(secret)
            return value
        if use["default"] is None:
            raise place.error(f"The environment variable {name} is not set, or is empty. Set it.")
        return use["default"]
