"""Checks of the options that users give. Each says what to change."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import GenericAlias, UnionType
from typing import Any

from retinue.errors import RetinueError
from retinue.messages.text import from_json, to_json

MAX_NUMBER = 10**308

CENTURY = 100 * 365 * 24 * 3600.0
"""It stands for an infinite number of seconds, which no store's whole numbers can hold."""


def invalid(message: str) -> RetinueError:
    """The error for an impossible option."""
    return RetinueError(message, code="INVALID_OPTIONS")


def shown(value: object) -> str:
    """A wrong value, for its error. The repr of a whole object, such as a config, may hold keys."""
    if isinstance(value, (str, int, float)) or is_type(value):
        return repr(value)
    return f"a value of type {type(value).__name__}"


def is_type(value: object) -> bool:
    """Whether it is a class, or something else that an annotation can hold, such as `list[int]`."""
    if value is None or isinstance(value, (type, GenericAlias, UnionType)):
        return True
    return type(value).__module__ in ("typing", "typing_extensions")


def did_you_mean(word: str, names: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no name is near. Case does not count."""
    from difflib import get_close_matches

    def plain(name: str) -> str:
        return name.strip()[:100].casefold()  # Comparing takes time by the square of the length.

    by_plain = {plain(name): name for name in names}
    nearest = get_close_matches(plain(word), by_plain, n=1)
    return f" Did you mean {by_plain[nearest[0]]!r}?" if nearest else ""


def check_count(name: str, value: object, least: int = 1) -> None:
    _check_fits_a_float(name, value)
    if type(value) is not int or value < least:
        raise invalid(f"{name} must be a whole number of at least {least}, not {shown(value)}.")


def check_amount(name: str, value: Any, *, zero: bool = True) -> None:
    _check_fits_a_float(name, value)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if not (is_number and (value >= 0 if zero else value > 0)):
        bound = "of at least 0" if zero else "above 0"
        hint = " Give its total_seconds()." if isinstance(value, timedelta) else ""
        raise invalid(f"{name} must be a number {bound}, not {shown(value)}.{hint}")


def _check_fits_a_float(name: str, value: object) -> None:
    """Counts and amounts meet floats in sums of time and money, where a larger one overflows."""
    if isinstance(value, int) and abs(value) > MAX_NUMBER:
        raise invalid(f"{name} is out of range: a whole number may be up to {MAX_NUMBER:g}.")


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise invalid(f"{name} must be one of {', '.join(map(repr, choices))}, not {shown(value)}.")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise invalid(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")


def json_object(name: str, value: object) -> dict[str, Any]:
    """A private copy of a mapping of JSON data."""
    check_type(name, value, Mapping)
    try:
        return dict(from_json(to_json(value)))
    except ValueError as error:
        raise invalid(f"{name} must hold only JSON data, but {error}.") from None
