"""Keeps a connection's secrets out of what the SDK and its HTTP client log."""

import logging
from contextvars import ContextVar

import anyio

from retinue.tools.mcp.address import Address

_ADDRESS: ContextVar[Address] = ContextVar("address")


def blank_logs(address: Address) -> None:
    """Applies to this task and to those that it starts. Other users of the SDK see no change."""
    _ADDRESS.set(address)
    for name in ("httpx2", "mcp.client.streamable_http"):
        logging.getLogger(name).addFilter(_blank)  # which adds it only once


def _blank(record: logging.LogRecord) -> bool:
    if address := _ADDRESS.get(None):
        if record.exc_info and isinstance(record.exc_info[1], anyio.BrokenResourceError):
            return False  # a message came as we were closing, which the SDK calls a parse error
        record.msg, record.args = address.blanked(record.getMessage()), ()
        record.exc_info = None  # it quotes pieces of the answer, which may be pieces of a secret
    return True
