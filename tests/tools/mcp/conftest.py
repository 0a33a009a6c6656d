import pytest

from tests.agents.conftest import s  # noqa: F401
from tests.tools.mcp.kit import Stub


@pytest.fixture
def stub(tmp_path):
    return Stub(tmp_path)
