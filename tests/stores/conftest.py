import os

import pytest

from tests.stores.processes import DURABLE, running
from tests.support.valkey import Valkey


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture
def valkey_url(server):
    return f"{server.url}?prefix={os.urandom(4).hex()}"


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/agents.db?patience=30"


@pytest.fixture(params=["memory", *DURABLE])
def url(request):
    return None if request.param == "memory" else request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def one(url):
    async with running(url) as process:
        yield process


@pytest.fixture
async def two(url, one):
    """Another process, except in memory, where there can be only one."""
    if url is None:
        yield one
    else:
        async with running(url) as process:
            yield process
