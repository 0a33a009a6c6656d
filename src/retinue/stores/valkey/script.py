"""The one Lua script, and what goes in and out of it."""

import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, get_args

import msgspec

from retinue.stores.ops import Notice, Op

# Each file uses the locals of those before it.
_FILES = ("wire", "keys", "notices", "leases", "handles", "senders", "owners", "batch")

# Lua does not roll back. With this first line, a server that is full or read-only refuses the
# script before it starts, and does not stop it for memory afterwards.
SOURCE = b"#!lua flags=no-cluster\n" + b"".join(
    files(__package__).joinpath(f"{name}.lua").read_bytes() for name in _FILES
)
DIGEST = hashlib.sha1(SOURCE, usedforsecurity=False).hexdigest()


def encode(header: dict[str, object], ops: Sequence[Op[Any]]) -> bytes:
    plain = msgspec.to_builtins(list(ops), builtin_types=(bytes,))
    return msgspec.msgpack.encode(header | {"ops": _bytes_as_text(plain)})


def _bytes_as_text(value: object) -> object:
    """The server's unpacker lacks msgpack's type for bytes, but its strings may hold any."""
    if isinstance(value, bytes):
        return msgspec.Raw(b"\xdb" + len(value).to_bytes(4) + value)
    if isinstance(value, dict):
        return {name: _bytes_as_text(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_bytes_as_text(item) for item in value]
    return value


def decode(reply: bytes, ops: Sequence[Op[Any]]) -> tuple[list[Any], list[Notice]]:
    notices, *packed = msgspec.msgpack.decode(reply, type=list[msgspec.Raw])
    answers = [_decoder(type(op)).decode(raw) for op, raw in zip(ops, packed, strict=True)]
    return answers, msgspec.msgpack.decode(notices, type=list[Notice])


@cache
def _decoder(operation: Any) -> msgspec.msgpack.Decoder[Any]:
    """For the `R` of the `Op[R]` that `operation` derives from."""
    return msgspec.msgpack.Decoder(get_args(operation.__orig_bases__[0])[0])
