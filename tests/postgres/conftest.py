import os

import pytest

from retinue import Supervisor
from tests.postgres.kit import PASSWORD, connected, schema_of


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)


@pytest.fixture
def url(postgres):
    return postgres.store_url()


@pytest.fixture
def db(url):
    with connected(url) as db:
        yield db
        db.execute(f"ROLLBACK; DROP SCHEMA IF EXISTS {schema_of(url)} CASCADE")


@pytest.fixture
def role(url, db):
    """A role with no rights but to log in with `PASSWORD`."""
    db.execute(f"CREATE ROLE {(name := f'role_{schema_of(url)}')} LOGIN PASSWORD '{PASSWORD}'")
    return name


@pytest.fixture
async def s(url, db):
    async with Supervisor(store=url) as s:
        yield s
