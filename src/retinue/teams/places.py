"""Where a value stands in a team file, and the errors that point there."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import attrs

from retinue.checks import did_you_mean
from retinue.errors import RetinueError
from retinue.messages.secrets import redact

Keys = tuple[str | int, ...]


@attrs.frozen
class Place:
    """`place / "tools" / 0` goes deeper. A reader that knows line numbers fills in `lines`."""

    file: str
    keys: Keys = ()
    lines: dict[Keys, int] = attrs.Factory(dict)

    def __truediv__(self, key: str | int) -> "Place":
        return Place(self.file, (*self.keys, key), self.lines)

    def error(self, problem: str, line: int | None = None) -> RetinueError:
        line = line or self.lines.get(self.keys)
        path = "".join(map(_step, self.keys)).removeprefix(".")
        where = self.file + (f", line {line}" if line else "") + (f", at {path}" if path else "")
        return RetinueError(
            redact(f"{where}: {problem}"),
            code="INVALID_DEFINITION",
            details={"file": self.file, "line": line, "place": path},
        )

    def unknown(self, what: str, word: str, valid: Collection[str]) -> RetinueError:
        hint = did_you_mean(word, valid)
        choices = ", ".join(list(valid)[:20]) + (", and more" if len(valid) > 20 else "")
        return self.error(f"Unknown {what} {word[:80]!r}.{hint} Choose from: {choices}.")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn the complaint of a constructor, such as `Limits`, into a mistake at this place."""
        try:
            yield
        except RetinueError as error:
            if error.code == "INVALID_DEFINITION":
                raise
            raise self.error(error.message) from None


def _step(key: str | int) -> str:
    return f".{key}" if isinstance(key, str) and key and key.isprintable() else f"[{key!r}]"
