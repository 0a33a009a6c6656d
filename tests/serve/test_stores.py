"""Servers on each store, with turns that another supervisor runs."""

import trio

from retinue import Agent, Hooks, ModelFailure, Supervisor
from retinue.testing import ScriptedModel
from tests.durable.conftest import durable, store, valkey  # noqa: F401
from tests.serve.crew import echo
from tests.serve.kit import follow, send, serving, settled, until


class Stammer(ScriptedModel):
    def __init__(self):
        super().__init__(["one two"])
        self.go_on = trio.Event()

    async def respond(self, request, stream):
        stream.text("one ")
        await self.go_on.wait()
        return await super().respond(request, stream)


async def test_a_reader_in_mid_step_gets_the_text_so_far_unless_it_resumes(store):  # noqa: F811
    model = Stammer()
    async with Supervisor(store=store, drain_timeout=0) as s, serving(s) as client:
        s.host("echo", lambda id: Agent(model))
        handle = await send(client, "Hi")
        with trio.fail_after(10):
            await until(client, handle, "text_delta")
            await until(client, handle, "text_delta")
        headers = {"Last-Event-ID": "1"}
        async with client.stream("GET", f"{handle}/events", headers=headers) as resumed:
            model.go_on.set()
            assert b'"text":"one "' not in await resumed.aread()
        assert not s._open_hosting().tracker.jobs()


async def test_a_server_follows_decides_and_clears_what_another_worker_runs(durable):  # noqa: F811
    async with Supervisor(store=durable, drain_timeout=0) as worker:
        worker.host("echo", lambda id: echo(hooks=Hooks(approve="defer")))
        paying = worker.address("echo", "1").send("pay")
        holding = worker.address("echo", "2").send("hold")
        for handle in paying, holding:
            await anext(handle.events())
        async with Supervisor(store=durable, drain_timeout=0) as s, serving(s) as client:

            async def approve(kind):
                if kind == "approval_requested":
                    [request] = (await client.get("/approvals")).json()
                    await client.post(f"/approvals/{request['id']}", json={"allow": True})

            events = await follow(client, f"/handles/{paying.id}", approve)
            assert events[-1][1]["status"] == "done"
            refused = await client.post("/agents/echo/2/clear")
            assert refused.status_code == 404
            s.host("echo", echo)
            assert (await client.post("/agents/echo/2/clear")).json() == {"aborted": 1}
            assert (await settled(client, f"/handles/{holding.id}"))["state"] == "aborted"
            history = (await client.get("/agents/echo/1/messages")).json()
            assert history[-1]["parts"][0]["text"] == "Got: paid"


async def test_the_console_is_told_whose_last_turn_failed(store):  # noqa: F811
    async with Supervisor(store=store) as s, serving(s) as client:
        s.host("echo", echo)
        s.host("down", lambda id: Agent(ScriptedModel([ModelFailure("No.", status=500)])))

        async def states():
            listed = (await client.get("/console/api/agents")).json()["conversations"]
            return {each["name"]: each["state"] for each in listed}

        for to, text in ("echo/1", "Hi"), ("echo/2", "explode"), ("down/1", "Hi"):
            await settled(client, await send(client, text, to))
        expected = {"echo/1": "idle", "echo/2": "failed", "down/1": "failed"}
        assert await states() == await states() == expected
        await settled(client, await send(client, "Hi", "echo/2"))
        assert (await states())["echo/2"] == "idle"
