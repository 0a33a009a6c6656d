"""Addresses, and the stores behind them."""

import pytest
import trio
import trio.testing

from retinue import Agent, MailboxFullError, Supervisor
from retinue.testing import ScriptedModel
from tests.durable.conftest import store as store
from tests.durable.conftest import valkey as valkey
from tests.durable.kit import raises_code
from tests.limits.kit import KIB, MIB, let_pass, measurer, slow, until
from tests.support.valkey import Valkey


async def test_a_kind_an_id_and_a_key_have_4_096_characters(store):
    longest, too_long = "🙂" * 4096, "x" * 4097
    async with Supervisor(store=store) as s:
        s.host(longest, measurer)
        address = s.address(longest, longest)
        for _ in range(2):
            assert (await address.ask("four", key=longest)).response == "4"
        for what, attempt in [
            ("kind", lambda: s.host(too_long, measurer)),
            ("kind", lambda: s.address(too_long, "1")),
            ("id", lambda: s.address(longest, too_long)),
            ("key", lambda: address.send("Hi", key=too_long)),
        ]:
            with raises_code("INVALID_OPTIONS", f"{what} has 4,097 characters.*may have 4,096"):
                attempt()
        assert len(await address.history()) == 2


@slow
@pytest.mark.memory(3072)
@pytest.mark.parametrize("store", ["memory", "sqlite"], indirect=True)
async def test_a_send_may_have_200_mib(store):
    size = 200 * MIB - KIB  # the rest is for its options
    async with Supervisor(store=store) as s:
        s.host("measurer", measurer)
        assert (await s.address("measurer", "1").ask("x" * size)).response == str(size)


@pytest.mark.memory(768)
async def test_a_larger_send_is_refused():
    async with Supervisor() as s:
        s.host("measurer", measurer)
        address = s.address("measurer", "1")
        with raises_code("INVALID_OPTIONS", "200 MiB. Send less"):
            address.send("x" * 200 * MIB)
        assert (await address.ask("four")).response == "4"


@pytest.mark.memory(1024)
async def test_on_valkey_a_send_has_32_mib(tmp_path):
    size = 32 * MIB - KIB
    with Valkey(tmp_path) as server:  # the shared one has a smaller cap
        async with Supervisor(store=server.url) as s:
            s.host("measurer", measurer)
            address = s.address("measurer", "1")
            with raises_code("INVALID_OPTIONS", "32 MiB. Send less"):
                address.send("x" * 32 * MIB)
            assert (await address.ask("x" * size)).response == str(size)


@pytest.mark.parametrize(
    "store",
    ["memory", pytest.param("sqlite", marks=slow), pytest.param("valkey", marks=slow)],
    indirect=True,
)
async def test_an_inbox_holds_65_536_sends(store):
    is_taken = trio.Event()

    async def unready(id):
        is_taken.set()
        await trio.sleep_forever()

    async with Supervisor(store=store, drain_timeout=0) as s:
        s.host("unready", unready)
        address = s.address("unready", "1")
        address.send("This one runs, and does not count")
        await is_taken.wait()
        handles = [address.send("Hi") for _ in range(65_536)]
        await handles[-1].accepted()
        with pytest.raises(MailboxFullError, match=r"65,?536.*ask\(\)"):
            await address.send("One more").accepted()
        assert {handle.state for handle in handles} == {"queued"}


async def test_1_000_turns_of_a_kind_run_at_once_and_the_next_waits(autojump_clock):
    started = []

    async def reply(request):
        started.append(request.messages[-1].text)
        await trio.sleep(5)
        return request.messages[-1].text

    async with Supervisor() as s:
        s.host("slow", lambda id: Agent(ScriptedModel(reply)))
        handles = [s.address("slow", str(n)).send(str(n)) for n in range(1001)]
        await trio.sleep(4)
        assert len(started) == 1000
        assert [int((await each.result()).response) for each in handles] == list(range(1001))


async def test_a_settled_handle_lasts_seven_days_and_its_history_for_good(autojump_clock):
    async with Supervisor() as s:
        s.host("measurer", measurer)
        await (handle := s.address("measurer", "1").send("four")).result()
        autojump_clock.jump(7 * 24 * 3600 - 10)
        await trio.sleep(5)
        assert (await (await s.handle(handle.id)).result()).response == "4"
        await trio.sleep(10)
        with raises_code("NOT_FOUND", "expired"):
            await s.handle(handle.id)
        assert len(await s.address("measurer", "1").history()) == 2


@pytest.mark.parametrize(("seconds", "fits"), [(29, True), (31, False)])
async def test_a_send_waits_30_seconds_for_a_store_that_is_down(
    mock_clock, tmp_path, seconds, fits
):
    with Valkey(tmp_path) as server:
        async with Supervisor(store=server.url, drain_timeout=0) as s:
            server.kill()
            handle = s.address("measurer", "1").send("four", key="k")
            await let_pass(mock_clock, seconds, cushion=0.002)
            if fits:
                server.start()
            else:
                await until(lambda: handle.state == "failed")
                with raises_code("STORE_UNAVAILABLE"):
                    await handle.accepted()
                server.start()
                handle = s.address("measurer", "1").send("four", key="k")
            mock_clock.rate = 1
            s.host("measurer", measurer)
            assert (await handle.result()).response == "4"
