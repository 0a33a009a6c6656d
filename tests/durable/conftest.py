import os

import pytest

from retinue import Supervisor
from tests.support.valkey import Valkey


@pytest.fixture(scope="session")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


def _url(request):
    if request.param == "valkey":
        return f"{request.getfixturevalue('valkey').url}?prefix={os.urandom(4).hex()}"
    if request.param == "postgres":
        return request.getfixturevalue("postgres").store_url()
    if request.param == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/agents.db?patience=30"
    return None


@pytest.fixture(params=["memory", "sqlite", "valkey", "postgres"])
def store(request):
    """An empty store's URL, to which `&option=value` can be added, or `None`."""
    return _url(request)


@pytest.fixture(params=["sqlite", "valkey", "postgres"])
def durable(request):
    """The same, for the stores that supervisors can share."""
    return _url(request)


@pytest.fixture
async def s(store):
    """An open supervisor on `store`."""
    async with Supervisor(store=store, drain_timeout=0) as supervisor:
        yield supervisor


@pytest.fixture
async def client(s, store):
    """A second supervisor, which hosts nothing. With no store it has to be the first."""
    if store is None:
        yield s
    else:
        async with Supervisor(store=store) as supervisor:
            yield supervisor
