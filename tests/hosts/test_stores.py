"""Each store under asyncio. Valkey's client is anyio code, which must stay on trio's side."""

import asyncio

import pytest

from retinue import AbortError, Hooks, Supervisor, tool
from tests.hosts.kit import on_each_loop, relaying, until
from tests.stores.conftest import schema_url, server, sqlite_url, valkey_url  # noqa: F401
from tests.support.valkey import Valkey


@pytest.fixture(params=["memory", "sqlite", "valkey", "postgres"])
def store(request):
    name = "schema" if request.param == "postgres" else request.param
    return None if name == "memory" else request.getfixturevalue(f"{name}_url")


class Desk:
    def __init__(self):
        self.calls = []

    async def pay(self, text: str) -> str:
        """Pay."""
        self.calls.append(text)
        return await asyncio.sleep(600 if text == "stall" else 0.001, f"Paid {text}.")

    async def __call__(self, id):
        await asyncio.sleep(0.001)
        pay = tool(self.pay, approval=lambda text: text == "large")
        return relaying(pay, hooks=Hooks(approve="defer"))


@on_each_loop
async def test_an_address_does_all_that_it_does_under_trio(store):
    async with Supervisor(store=store) as s:
        s.host("desk", desk := Desk())
        asks = [s.address("desk", str(id)).ask(str(id), key="k") for id in [*range(10), 0]]
        answers = [result.unwrap() for result in await asyncio.gather(*asks)]
        assert answers == [f"Paid {id}." for id in [*range(10), 0]] and len(desk.calls) == 10

        address = s.address("desk", "0")
        handle = address.send("large")
        [request] = await until(s.approvals)
        assert await s.decide(request.id, True)
        assert (await (await s.handle(handle.id)).result()).unwrap() == "Paid large."

        handle = address.send("stall")
        await until(lambda: "stall" in desk.calls)
        await address.clear()
        with pytest.raises(AbortError):
            await handle.result()
        assert "aborted" in (await address.history())[-1].results[0].content
        await address.delete()
        assert await address.history() == ()


@pytest.mark.parametrize("store", ["sqlite", "valkey", "postgres"], indirect=True)
@on_each_loop
async def test_a_waiting_turn_passes_to_another_supervisor_on_the_same_loop(store):
    desk = Desk()
    async with Supervisor(store=store) as web:
        handle = web.address("desk", "1").send("large")
        async with Supervisor(store=store) as first:
            first.host("desk", desk)
            [request] = await until(web.approvals)
        assert await web.decide(request.id, True)
        async with Supervisor(store=store) as second:
            second.host("desk", desk)
            assert (await handle.result()).unwrap() == "Paid large."
    assert desk.calls == ["large"]


@on_each_loop
async def test_valkey_is_found_again_after_a_crash(tmp_path):
    with Valkey(tmp_path) as valkey:
        async with Supervisor(store=valkey.url) as s:
            s.host("desk", Desk())
            await s.address("desk", "1").ask("before")
            valkey.kill()
            handle = s.address("desk", "1").send("meanwhile")
            await asyncio.to_thread(valkey.start)
            assert (await handle.result()).unwrap() == "Paid meanwhile."
            assert len(await s.address("desk", "1").history()) == 8
