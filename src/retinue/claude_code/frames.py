"""Bytes to frames, and their fields. A field of the wrong type reads as an empty one."""

import re
from collections import deque
from typing import Any, TypeAlias

from retinue.messages.text import from_json
from retinue.models.protocols.codec import MAX_COUNT, tokens

MAX_LINE_BYTES = 128 * 2**20

Frame: TypeAlias = dict[str, Any]

_OBJECT = re.compile(r'\{\s*"')


class Lines:
    def __init__(self) -> None:
        self._whole: deque[bytes | bytearray] = deque()
        self._rest = bytearray()

    def add(self, data: bytes | bytearray) -> None:
        first, *others = data.split(b"\n")
        self._rest += first
        if others:
            self._whole += (self._rest, *others[:-1])
            self._rest = bytearray(others[-1])
        if len(self._rest) > MAX_LINE_BYTES:
            raise ValueError(f"it is over {MAX_LINE_BYTES // 2**20} MiB")

    def pop(self) -> bytes | bytearray | None:
        return self._whole.popleft() if self._whole else None


def parse(line: bytes | bytearray) -> Frame | None:
    """`None` for stray output. A broken frame raises `ValueError`: it may have been the result."""
    decoded = line.decode(errors="replace").strip()
    return dict(from_json(decoded)) if _OBJECT.match(decoded) else None


def text(frame: Frame, name: str) -> str:
    value = frame.get(name)
    return value if isinstance(value, str) else ""


def count(frame: Frame, name: str) -> int:
    value = frame.get(name)
    return tokens(value) if type(value) is int else 0


def amount(frame: Frame, name: str) -> float:
    value = frame.get(name)
    return value if isinstance(value, float) and 0 <= value <= MAX_COUNT else count(frame, name)


def child(frame: Frame, name: str) -> Frame:
    value = frame.get(name)
    return value if isinstance(value, dict) else {}


def children(frame: Frame, name: str) -> list[Frame]:
    value = frame.get(name)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
