from functools import cache

import pytest

from tests.durable.moving.kit import Old
from tests.support.release import RELEASE


@pytest.fixture(scope="session")
def written_by(request, tmp_path_factory):
    """Each of these stores is made once, so a test must use a clone."""

    @cache
    def store(kind, commit):
        server = request.getfixturevalue("valkey") if kind == "valkey" else None
        return Old(tmp_path_factory.mktemp("old"), server, commit)

    return store


@pytest.fixture(params=["sqlite", "valkey"])
def old(request, written_by):
    return written_by(request.param, RELEASE)
