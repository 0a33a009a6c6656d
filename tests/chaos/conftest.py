import pytest

from tests.chaos.log import Log
from tests.support.valkey import Valkey


@pytest.fixture(params=["sqlite", "valkey"])
def server(request, tmp_path):
    """`None` for SQLite."""
    if request.param == "sqlite":
        yield None
    else:
        with Valkey(tmp_path / "valkey") as server:
            yield server


@pytest.fixture
def url(server, tmp_path):
    return server.url if server else f"sqlite:///{tmp_path}/agents.db"


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "effects.jsonl")
