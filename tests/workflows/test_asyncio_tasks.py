"""Tasks that a workflow's function starts with `asyncio.create_task`."""

import asyncio

from retinue import Supervisor, Workflow
from tests.workflows.kit import started


def test_a_listener_is_cancelled_at_a_park_and_goes_on_after_it(tmp_path):
    listeners = []

    async def cart(flow):
        items = []

        async def listen():
            for n in range(10):
                items.append(await flow.wait(f"item {n}", signal="add"))

        listeners.append(asyncio.create_task(listen()))
        await flow.wait("check out")
        return items

    async def main():
        async with Supervisor(store=(store := f"sqlite:///{tmp_path}/s.db")) as s:
            s.host("cart", lambda id: Workflow(cart))
            await started(handle := s.address("cart", "7").send(None), "item 0")
            await s.address("cart", "7").signal("add", "lamp")
            await started(handle, "item 1")
        async with Supervisor(store=store) as s:
            s.host("cart", lambda id: Workflow(cart))
            await s.address("cart", "7").signal("check out")
            assert (await (await s.handle(handle.id)).result()).unwrap() == ["lamp"]
        assert [task.cancelled() for task in listeners] == [True, True]

    asyncio.run(main())
