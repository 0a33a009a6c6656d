"""`/metrics`, as Prometheus's own client reads it."""

import trio
from prometheus_client.parser import text_string_to_metric_families

from retinue import Hooks, Supervisor
from tests.durable.conftest import store, valkey  # noqa: F401
from tests.serve.crew import echo
from tests.serve.kit import send, serving, settled, until

STATES = ["queued", "running", "waiting", "failed"]


async def scrape(client):
    """Each kind's turns in the order of `STATES`, and the age of its oldest queued send."""
    response = await client.get("/metrics")
    assert response.headers["content-type"] == "text/plain; version=0.0.4; charset=utf-8"
    turns, ages = text_string_to_metric_families(response.text)
    assert [(each.name, each.type) for each in (turns, ages)] == [
        ("retinue_turns", "gauge"),
        ("retinue_oldest_queued_seconds", "gauge"),
    ]
    counts = {(each.labels["kind"], each.labels["state"]): each.value for each in turns.samples}
    ages = {each.labels["kind"]: each.value for each in ages.samples}
    return {kind: [counts[kind, state] for state in STATES] for kind in ages}, ages


async def test_each_kind_in_the_store_or_hosted_here_has_its_load(store):  # noqa: F811
    async with Supervisor(store=store, drain_timeout=0) as s, serving(s) as client:
        s.host("echo", lambda id: echo(hooks=Hooks(approve="defer")))
        s.host("quiet", echo)
        for text in ("Hi", "explode", "explode", "explode"):
            await settled(client, await send(client, text))
        await until(client, await send(client, "hold"), "tool_started")
        for to in ("echo/2", "echo/3"):
            await until(client, await send(client, "pay", to), "approval_requested")
        for _ in range(4):
            await send(client, "later")
        expected = {"echo": [4, 1, 2, 3], "quiet": [0, 0, 0, 0]}
        if store:
            await s.address("elsewhere", "1").send("Hi").accepted()
            expected["elsewhere"] = [1, 0, 0, 0]
        counts, ages = await scrape(client)
    assert counts == expected
    assert ages["echo"] > ages["quiet"] == 0


async def test_any_kind_is_a_label(s, client):
    kinds = ['a"} 1\nforged{kind="b', "back\\n\\", "é/ %", "lone \ud800"]
    for kind in kinds:
        s.host(kind, echo)
    await s.address(kinds[2], "1").send("hold").accepted()
    counts, _ = await scrape(client)
    assert counts.keys() == {*kinds[:3], "lone \\ud800"}
    assert sum(counts[kinds[2]]) == 1


async def test_a_fleet_with_no_worker_sees_the_sends_that_are_due(tmp_path):
    url = f"sqlite:///{tmp_path}/agents.db"
    async with Supervisor(store=url) as sender:
        sends = [sender.address("echo", str(n)).send("Hi", delay=0.5) for n in range(250)]
        for handle in [*sends, sender.address("echo", "1").send("Hi", delay=3600)]:
            await handle.accepted()
    async with Supervisor(store=url) as s, serving(s) as client:
        await trio.sleep(0.5)
        assert (await scrape(client))[0] == {"echo": [250, 0, 0, 0]}
