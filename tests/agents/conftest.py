import pytest

from retinue import Supervisor


@pytest.fixture
async def s():
    """An open supervisor. For the virtual clock, the test itself must name `autojump_clock`."""
    async with Supervisor() as supervisor:
        yield supervisor
