import os

import pytest

from tests.models.protocols.every import PROTOCOLS


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_BASE_URL", "_PROXY", "OLLAMA_HOST")):
            monkeypatch.delenv(name)


@pytest.fixture
def short_backoff(monkeypatch):
    """Sockets need the real clock, so the waits themselves are shortened."""
    monkeypatch.setattr("retinue.models.http.retries.FIRST_BACKOFF", 0.002)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return PROTOCOLS[request.param]
