"""The limits on a definition, whether it comes from a file or a mapping."""

from collections.abc import Mapping

from retinue.checks import MAX_NUMBER
from retinue.teams.places import Place

MAX_DEPTH = 64
MAX_VALUES = 100_000  # with each alias counted as all that it stands for

TOO_DEEP = f"The nesting is deeper than {MAX_DEPTH} levels. Flatten it, as with $defs in a schema."
TOO_MANY = f"There are over {MAX_VALUES:,} values, counting what aliases repeat. Split the team."


def check_size(data: object, place: Place) -> None:
    """Bounds the work of all that follows. It also finds a mapping that holds itself."""
    level, count = [data], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for value in level:
            if isinstance(value, Mapping | list | tuple):
                below += value.values() if isinstance(value, Mapping) else value
            elif isinstance(value, int) and abs(value) > MAX_NUMBER:
                raise place.error(f"A number is beyond {MAX_NUMBER:g}. Use a smaller one.")
            if count + len(below) > MAX_VALUES:
                raise place.error(TOO_MANY)
        level, count = below, count + len(below)
    if level:
        raise place.error(TOO_DEEP)
