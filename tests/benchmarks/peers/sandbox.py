"""Peers run with a scrubbed environment, a dummy key, telemetry off and loopback only."""

import contextlib
import os
import socket
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parents[3]
LOOPBACK = "127.0.0.1"
API_KEY = "dummy"
QUIET_ENV = {
    "AGNO_TELEMETRY": "false",
    "AUTOGEN_DISABLE_RUNTIME_TRACING": "true",
    "DO_NOT_TRACK": "1",
    "LANG": "C.UTF-8",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "OPENAI_API_KEY": API_KEY,
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


@contextlib.contextmanager
def isolated():
    """Scrub the environment, work in an empty folder, and fail on any non-loopback connection."""
    refused = []
    real_connect, real_lookup = socket.socket.connect, socket.getaddrinfo

    def check(host):
        if host not in (LOOPBACK, LOOPBACK.encode()):
            refused.append(host)
            raise OSError(f"refusing to contact {host!r}")

    def connect(sock, address):
        check(address[0])
        return real_connect(sock, address)

    def lookup(host, *args, **kwargs):
        check(host)
        return real_lookup(host, *args, **kwargs)

    socket.socket.connect, socket.getaddrinfo = connect, lookup
    entries = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    python_path = os.pathsep.join(map(os.path.abspath, entries))
    with tempfile.TemporaryDirectory() as home, contextlib.chdir(home):
        os.environ.clear()
        os.environ.update(QUIET_ENV, HOME=home, PATH=os.defpath, PYTHONPATH=python_path)
        yield
    assert not refused, f"tried to leave loopback: {refused}"
