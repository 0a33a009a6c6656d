import pytest

from tests.durable.resuming.kit import CrashingSite, Site


@pytest.fixture(params=["crash", "shutdown", "shutdown on valkey"])
def site(request, tmp_path):
    """A store whose workers each end in this way."""
    if request.param == "shutdown on valkey":
        return Site(f"{request.getfixturevalue('valkey').url}?prefix={tmp_path.name}")
    if request.param == "shutdown":
        return Site(f"sqlite:///{tmp_path}/agents.db")
    return CrashingSite(tmp_path)


@pytest.fixture
def crashes(tmp_path):
    return CrashingSite(tmp_path)
