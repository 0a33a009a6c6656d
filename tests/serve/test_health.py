"""`/healthz` and `/metrics`, over real servers that fail in each way."""

import os
import signal
from contextlib import asynccontextmanager, contextmanager

import pytest
import trio

from retinue import Supervisor
from retinue.serve import metrics
from retinue.serve.rest import PROBE_INTERVAL
from tests.durable.conftest import store, valkey  # noqa: F401
from tests.serve.crew import echo
from tests.serve.kit import serving
from tests.support.needs import posix_only
from tests.support.postgres import Postgres
from tests.support.valkey import Valkey

PASSWORD = "made-up-password"
UNREACHED = {
    "name": "RetinueError",
    "message": "The store cannot be reached.",
    "code": "STORE_UNAVAILABLE",
}


@pytest.fixture
def server(tmp_path):
    with Valkey(tmp_path, "--user", "agents", "on", f">{PASSWORD}", "~*", "&*", "+@all") as running:
        yield running


@asynccontextmanager
async def checked(server):
    """Yields the supervisor, and a client with no token."""
    url = server.url.replace("//", f"//agents:{PASSWORD}@")
    async with Supervisor(store=url, drain_timeout=0) as s, serving(s) as client:
        del client.headers["authorization"]
        yield s, client


async def health_once(client, status):
    with trio.fail_after(20):  # less than the store's patience, after which any operation fails
        while (response := await client.get("/healthz")).status_code != status:
            await trio.sleep(0.05)
    return response.json()


@contextmanager
def killed(server):
    server.kill()
    yield
    server.start()


@contextmanager
def paused(server):
    os.kill(server.process.pid, signal.SIGSTOP)
    yield
    os.kill(server.process.pid, signal.SIGCONT)


@contextmanager
def refusing_the_password(server):
    server.command("ACL", "SETUSER", "agents", "resetpass", ">another")
    server.command("CLIENT", "KILL", "USER", "agents")
    yield
    server.command("ACL", "SETUSER", "agents", f">{PASSWORD}")


async def test_every_store_is_healthy_while_it_answers(store):  # noqa: F811
    async with Supervisor(store=store) as s, serving(s) as client:
        assert (await client.get("/healthz")).json() == {"ok": True}


@posix_only("SIGSTOP")
@pytest.mark.parametrize("fault", [killed, paused, refusing_the_password])
async def test_it_follows_the_store_down_and_up_and_tells_nothing_else(server, fault):
    async with checked(server) as (_, client):
        assert await health_once(client, 200) == {"ok": True}
        with fault(server):
            error = (await health_once(client, 503))["error"]
            assert {key: value for key, value in error.items() if value} == UNREACHED
        assert await health_once(client, 200) == {"ok": True}


async def test_health_and_metrics_follow_postgresql_down_and_up(monkeypatch):
    with Postgres() as server:
        async with Supervisor(store=server.store_url(), drain_timeout=0) as s, serving(s) as client:
            s.host("echo", echo)
            assert await health_once(client, 200) == {"ok": True}
            with killed(server), monkeypatch.context() as patch:
                patch.setattr(metrics, "TIMEOUT", 0.2)
                response = await client.get("/metrics")
                assert (response.status_code, "retinue_" in response.text) == (503, False)
                error = (await health_once(client, 503))["error"]
                assert {key: value for key, value in error.items() if value} == UNREACHED
            assert await health_once(client, 200) == {"ok": True}
            assert 'retinue_turns{kind="echo"' in (await client.get("/metrics")).text


@posix_only("SIGSTOP")
async def test_polling_does_not_pile_up_work_for_the_store(server, monkeypatch):
    async def poll():
        async with trio.open_nursery() as nursery:
            for _ in range(50):
                nursery.start_soon(client.get, "/healthz")

    async with checked(server) as (s, client):
        link, submitted = s._open_hosting().link, []
        submit = link.submit
        monkeypatch.setattr(link, "submit", lambda op: submitted.append(op) or submit(op))
        with paused(server):
            for _ in range(3):
                await poll()
                await trio.sleep(PROBE_INTERVAL / 2)
            assert len(submitted) == 1
        began = trio.current_time()
        await health_once(client, 200)
        await poll()
        assert len(submitted) <= 2 + (trio.current_time() - began) / PROBE_INTERVAL


async def test_it_does_not_wait_behind_a_backlog(server):
    async with checked(server) as (s, client):
        *_, last = [s.address("lead", str(n)).send("Hi") for n in range(10_000)]
        assert (await client.get("/healthz")).status_code == 200
        assert not last._job.is_accepted
