"""What must hold of whatever a turn gave, so that it can be stored, shown and added up."""

import math

import msgspec

from retinue import Message
from retinue.messages.history import checked


def check_usage(usage):
    *counts, usd, _ = msgspec.structs.astuple(usage)
    assert all(type(count) is int and 0 <= count < 2**63 for count in counts), usage
    assert usd is None or 0 <= usd < math.inf, usage


def check_history(messages):
    """Return the history as it comes back from JSON, which an agent must accept."""
    restored = msgspec.json.decode(msgspec.json.encode(messages), type=tuple[Message, ...])
    assert checked(restored) == tuple(messages)
    return restored


def check_encodable(*values):
    msgspec.json.decode(msgspec.json.encode(values))
