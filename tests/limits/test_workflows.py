"""Long runs, and large ones."""

import pytest

from retinue import ActionError, Supervisor, Workflow
from tests.durable.conftest import store as store
from tests.limits.kit import MIB, slow
from tests.workflows.kit import Shop


async def fails_and_is_retried(url, first):
    """The calls that a run has made, which does `first` and then fails once."""
    shop = Shop()

    async def work(flow):
        await first(flow, shop)
        await flow.run("mail", shop.mail)

    async with Supervisor(store=url) as s:
        s.host("work", lambda id: Workflow(work))
        shop.is_down, handle = True, s.address("work", "1").send(None)
        with pytest.raises(ActionError, match="'mail'"):
            await handle.result()
        shop.is_down = False
        assert (await (await s.retry(handle.id)).result()).ok
    return shop.done


@slow
@pytest.mark.memory(2048)
@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_a_run_of_100_000_actions_is_retried_with_none_repeated(store):
    def first(flow, shop):
        return flow.map(
            "all", lambda f, n: f.run("a", shop.note, n), range(100_000), concurrency=64
        )

    *numbers, _, _ = await fails_and_is_retried(store, first)
    assert sorted(numbers) == list(range(100_000))


@slow
@pytest.mark.memory(4096)
@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_a_run_with_more_results_than_a_send_may_have_is_retried(store):
    async def first(flow, shop):
        async def page(n):
            await shop.note(n)
            return "x" * MIB

        for n in range(155):
            assert len(await flow.run(f"page {n}", page, n)) == MIB

    assert await fails_and_is_retried(store, first) == [*range(155), "mail", "mail"]
