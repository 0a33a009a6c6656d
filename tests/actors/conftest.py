import pytest
import trio


@pytest.fixture
async def watchdog():
    """On the virtual clock a hang uses up this week, and so fails at once."""
    with trio.fail_after(604_800):
        yield
