import os
from urllib.parse import parse_qs, urlsplit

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


@pytest.fixture
def schema_url(postgres):
    yield (url := postgres.store_url())
    (schema,) = parse_qs(urlsplit(url).query)["schema"]
    postgres.query(postgres.url(), f"DROP SCHEMA IF EXISTS {schema} CASCADE")


@pytest.fixture(params=["memory", *DURABLE])
def url(request):
    fixtures = {"sqlite": "sqlite_url", "valkey": "valkey_url", "postgres": "schema_url"}
    return None if request.param == "memory" else request.getfixturevalue(fixtures[request.param])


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
