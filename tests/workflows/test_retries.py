"""A retry repeats no effect and loses no signal, whatever became of the run and its children."""

import pytest
import trio

from retinue import ActionError, RetinueError, Supervisor, Workflow
from retinue.messages.secrets import Secret
from tests.durable.kit import parked
from tests.workflows.kit import DAY, Shop, run_once, started

pytestmark = pytest.mark.usefixtures("quick_parking")


def payout_at(shop):
    async def payout(flow):
        await flow.run("pay", shop.note, "pay")
        await flow.run("mail", shop.mail)
        return await flow.run("file", shop.note, "file")

    shop.is_down = True
    return lambda id: Workflow(payout)


async def failed(handle):
    with pytest.raises(RetinueError):
        await handle.result()
    return handle.id


async def test_a_child_that_was_retried_by_itself_is_not_retried_again():
    shop = Shop()

    async def outer(flow):
        return (await flow.ask("child", child, None)).unwrap()

    async with Supervisor() as s:
        s.host("payout", payout_at(shop))
        s.host("outer", lambda id: Workflow(outer))
        child = s.address("payout", "1")
        id = await failed(s.address("outer", "1").send(None))
        again = await failed(await s.retry((await child.turns())[0].id))
        shop.is_down = False
        await (await s.retry(again)).result()
        assert (await (await s.retry(id)).result()).unwrap() == "file"
    assert shop.done == ["pay", "mail", "mail", "mail", "file"]


async def test_a_child_whose_handle_has_expired_does_not_start_over(autojump_clock):
    shop = Shop()

    async def outer(flow):
        try:
            await flow.ask("child", s.address("payout", "1"), None)
        except ActionError:
            await flow.sleep("grace", 30 * DAY)
            raise

    async with Supervisor() as s:
        s.host("payout", payout_at(shop))
        s.host("outer", lambda id: Workflow(outer))
        id = await failed(s.address("outer", "1").send(None))
        shop.is_down = False
        with pytest.raises(ActionError, match="'child'") as caught:
            await (await s.retry(id)).result()
    assert (caught.value.code, shop.done) == ("OUTCOME_UNKNOWN", ["pay", "mail"])


async def test_a_retry_of_a_child_that_is_aborted_in_its_inbox_loses_nothing(autojump_clock):
    shop = Shop()

    async def payout(flow, is_blocker: bool):
        await (flow.sleep("block", 100) if is_blocker else flow.run("pay", shop.note, "pay"))
        await flow.run("mail", shop.mail)

    async def outer(flow):
        with trio.fail_after(10):
            await flow.ask("child", child, False)

    async with Supervisor() as s:
        s.host("payout", lambda id: Workflow(payout))
        s.host("outer", lambda id: Workflow(outer))
        shop.is_down, child = True, s.address("payout", "1")
        id = await failed(s.address("outer", "1").send(None))
        shop.is_down, busy = False, child.send(True)
        id = await failed(await s.retry(id))
        await busy.result()
        await (await s.retry(id)).result()
    assert shop.done.count("pay") == 1


async def test_a_child_that_ends_just_as_it_is_cancelled_is_not_run_again(autojump_clock):
    shop, scopes = Shop(), []

    async def inner(flow):
        await flow.run("pay", shop.note, "pay")

    async def outer(flow):
        with trio.CancelScope() as scope:
            scopes.append(scope)
            await flow.ask("child", Workflow(inner), None)
        await flow.run("mail", shop.mail)

    def cancel_at_the_end(event):
        if type(event).__name__ == "TurnEnded" and len(event.path) > 1 and shop.is_down:
            scopes[0].cancel()

    async with Supervisor(on_event=cancel_at_the_end) as s:
        s.host("outer", lambda id: Workflow(outer))
        shop.is_down = True
        id = await failed(s.address("outer", "1").send(None))
        shop.is_down = False
        await (await s.retry(id)).result()
    assert shop.done == ["pay", "mail", "mail"]


@pytest.mark.parametrize("has_begun", [True, False])
async def test_a_signal_outlasts_a_factory_that_fails(tmp_path, has_begun):
    async def approve(flow):
        return await flow.wait("manager", str, timeout=2)

    def make(id):
        if is_broken:
            raise ImportError("A bad deploy.")
        return Workflow(approve)

    async with Supervisor(store=f"sqlite:///{tmp_path}/s.db") as s:
        address, is_broken = s.address("approve", "1"), False
        await (handle := address.send(None)).accepted()
        if has_begun:
            s.host("approve", make)
            await started(handle, "manager")
            await parked(s)
        is_broken = True
        assert await address.signal("manager", "yes")
        if not has_begun:
            s.host("approve", make)
        id = await failed(await s.retry(await failed(handle)))
        is_broken = False
        assert (await (await s.retry(id)).result()).unwrap() == "yes"


async def test_a_retry_does_not_take_a_key_that_its_run_had_taken():
    shop = Shop()

    async def vote(flow):
        first = await flow.wait("first", signal="vote")
        await flow.run("mail", shop.mail)
        return [first, await flow.wait("second", signal="vote")]

    async with Supervisor() as s:
        s.host("vote", lambda id: Workflow(vote))
        shop.is_down, handle = True, (address := s.address("vote", "1")).send(None)
        await address.signal("vote", "a", key="a")
        id, shop.is_down = await failed(handle), False
        handle = await s.retry(id)
        for voter in "ab":
            await address.signal("vote", voter, key=voter)
        assert (await handle.result()).unwrap() == ["a", "b"]


async def test_an_address_does_not_load_its_earlier_runs(store):
    async def echo(flow, text: str):
        return await flow.run("check", int, text)

    async with Supervisor(store=store) as s:
        s.host("echo", lambda id: Workflow(echo))
        address = s.address("echo", "1")
        for text in "12":
            await address.ask(text)
        for text in "xy":
            id = await failed(address.send(text))
        await failed(await s.retry(id))
        assert [message.text for message in await address.history()] == ["y"]
        shown = [[message.text for message in turn.messages] for turn in await address.turns()]
        assert shown == [["1", "1"], ["2", "2"], ["x"], ["y"], []]


async def test_a_run_that_its_own_timeout_has_ended_waits_again(autojump_clock):
    async def hurried(flow):
        with trio.fail_after(10):
            return await flow.wait("manager")

    async with Supervisor() as s:
        s.host("hurried", lambda id: Workflow(hurried))
        handle = await s.retry(await failed((address := s.address("hurried", "1")).send(None)))
        await address.signal("manager", "yes")
        assert (await handle.result()).unwrap() == "yes"


async def test_of_two_retries_at_once_one_is_refused(store):
    shop, results = Shop(), []

    async def retry():
        try:
            results.append((await (await s.retry(id)).result()).unwrap())
        except RetinueError as error:
            results.append(error.code)

    async with Supervisor(store=store) as s:
        s.host("payout", payout_at(shop))
        id = await failed(s.address("payout", "1").send(None))
        shop.is_down = False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(retry)
            nursery.start_soon(retry)
    assert results == ["CONFLICT", "file"]


async def test_the_log_of_a_failed_action_has_no_key(caplog):
    key = Secret("sk-" + "7f3a" * 8)

    async def fetch():
        raise ConnectionError(f"no route for {key.value}")

    with pytest.raises(ActionError):
        await run_once(lambda flow: flow.run("fetch", fetch))
    assert "no route for" in caplog.text
    assert key.value not in caplog.text
