import pytest

from retinue import Hooks, Supervisor
from tests.serve.crew import echo
from tests.serve.kit import serving


@pytest.fixture
async def s():
    async with Supervisor(drain_timeout=0) as supervisor:
        yield supervisor


@pytest.fixture
async def client(s):
    """A client, with the token, of a server over `s`. Host kinds on `s` at any time."""
    async with serving(s) as client:
        yield client


@pytest.fixture
async def team(s, client):
    """The same, with the kind `echo` hosted."""
    s.host("echo", lambda id: echo(hooks=Hooks(approve="defer")))
    return client
