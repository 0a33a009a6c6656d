"""A supervisor in FastAPI's lifespan, through the stops and starts of real uvicorn processes."""

import asyncio
import signal
import time

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from retinue import TextDelta, stream
from retinue.testing import ScriptedModel, call
from tests.hosts.kit import LOOPS, on_each_loop
from tests.hosts.servers import Uvicorn, on_this_loop
from tests.support.needs import posix_only

pytestmark = posix_only("SIGTERM and uvloop")


class Bank(Uvicorn):
    def __init__(self, folder, postgres, url):
        super().__init__("tests.hosts.bank:app", folder, DATABASE_URL=url)
        self._query = lambda sql: postgres.query(url, sql)
        self._query("CREATE TABLE payments (word text, pid int)")
        # Each request has a new connection, which any worker may take.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.client = httpx.Client(base_url=self.url, limits=limits, timeout=60, trust_env=False)

    def send(self, text, id="1"):
        return self.client.post(f"/send/{id}", params={"text": text}).raise_for_status().json()

    def result(self, handle):
        return self.client.get("/result", params={"id": handle}).raise_for_status().json()

    def payments(self):
        return self._query("SELECT word FROM payments ORDER BY word")

    def payers(self):
        return len(self._query("SELECT DISTINCT pid FROM payments"))

    def wait_for_payment(self, word):
        give_up = time.monotonic() + 60
        while word not in self.payments():
            assert time.monotonic() < give_up
            time.sleep(0.02)


@pytest.fixture
def bank(tmp_path, postgres, postgres_url):
    with Bank(tmp_path, postgres, postgres_url) as bank, bank.client:
        yield bank


def test_each_stop_suspends_the_turn_and_the_next_process_goes_on_with_it(bank):
    bank.start("--loop", "uvloop")
    handle = bank.send("slow-1 slow-2 usual")
    bank.wait_for_payment("slow-1")
    bank.stop(signal.SIGTERM)
    assert bank.payments() == ["slow-1"]

    bank.start("--loop", "asyncio")
    bank.wait_for_payment("slow-2")
    bank.stop(signal.SIGINT)
    assert bank.payments() == ["slow-1", "slow-2"]

    bank.start("--loop", "asyncio")
    assert bank.result(handle) == "paid slow-1, paid slow-2, paid usual"
    bank.stop(signal.SIGTERM)
    assert (bank.payments(), bank.payers()) == (["slow-1", "slow-2", "usual"], 3)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_reload_in_mid_call_repeats_nothing(bank, tmp_path, loop):
    (source := tmp_path / "edited.py").touch()
    bank.start("--reload", "--loop", loop)
    handle = bank.send("slow usual")
    bank.wait_for_payment("slow")
    source.write_text("# A change.")
    bank.wait_for("Application startup complete", times=2)
    assert bank.result(handle) == "paid slow, paid usual"
    bank.stop()
    assert (bank.payments(), bank.payers()) == (["slow", "usual"], 2)


@pytest.mark.parametrize("loop", LOOPS)
def test_workers_share_a_store(bank, loop):
    bank.start("--workers", "2", "--loop", loop)
    bank.wait_for("Application startup complete", times=2)
    words = [f"joint-{number}" for number in range(10)]
    handles = [bank.send(word, id=word) for word in words]
    assert [bank.send(word, id=word) for word in words] == handles
    assert [bank.result(handle) for handle in handles] == [f"paid {word}" for word in words]
    bank.stop()
    assert (bank.payments(), bank.payers()) == (words, 2)


@on_each_loop
async def test_a_route_of_ones_own_streams_a_turn_that_ends_when_its_client_leaves():
    app, started, unwound = FastAPI(), asyncio.Event(), asyncio.Event()

    async def wait() -> None:
        """Wait."""
        try:
            started.set()
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0.01)
            unwound.set()

    async def pieces():
        async with stream(ScriptedModel([["Wait.", call(wait)]]), "Hi", tools=[wait]) as handle:
            async for event in handle.events():
                if isinstance(event, TextDelta):
                    yield event.text + "\n"

    @app.get("/")
    async def chat():
        return StreamingResponse(pieces())

    async with on_this_loop(app) as url, httpx.AsyncClient(trust_env=False) as client:
        async with client.stream("GET", url) as response:
            lines = response.aiter_lines()
            assert await anext(lines) == "Wait."
            await started.wait()
        await unwound.wait()
