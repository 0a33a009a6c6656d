import pytest

from tests.chaos.log import Log
from tests.support.postgres import Postgres
from tests.support.valkey import Valkey


@pytest.fixture(params=["sqlite", "valkey", "postgres"])
def server(request, tmp_path):
    """`None` for SQLite."""
    if request.param == "sqlite":
        yield None
    else:
        with Valkey(tmp_path / "valkey") if request.param == "valkey" else Postgres() as server:
            yield server


@pytest.fixture
def url(server, tmp_path):
    """`&option=value` can be added to it."""
    if isinstance(server, Postgres):
        return server.store_url()
    return f"{server.url if server else f'sqlite:///{tmp_path}/agents.db'}?patience=30"


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "effects.jsonl")
