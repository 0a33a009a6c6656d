import asyncio
import subprocess
import sys

import httpx2
import hypercorn.trio
import pytest
import trio
from starlette.applications import Starlette
from starlette.routing import Mount

from retinue import Hooks, RetinueError, Supervisor
from retinue.serve import Caller, create_app
from tests.agents.telemetry.conftest import spans  # noqa: F401
from tests.serve.crew import echo
from tests.serve.kit import TOKEN, client_for, send, settled


@pytest.mark.parametrize("token", ["", 7, "two words", "é"])
def test_a_token_that_no_header_could_carry_is_refused(token):
    with pytest.raises(RetinueError, match="not empty"):
        create_app(Supervisor(), token=token)


def test_it_gives_503_before_and_after_its_supervisor_is_open():
    s, asked = Supervisor(), []
    app = create_app(s, authorize=lambda _: asked.append(1) or Caller("ada", kinds=["echo"]))

    async def statuses():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
            paths = ["healthz", "approvals", "agents/echo/1/messages"]
            return {(await client.get(f"http://app/{path}")).status_code for path in paths}

    async def main():
        assert await statuses() == {503}
        async with s:
            s.host("echo", echo)
            assert await statuses() == {200}
        assert await statuses() == {503}

    asyncio.run(main())
    assert len(asked) == 2


@pytest.mark.parametrize("end", ["send raises", "the server cancels"])
def test_a_stream_that_its_server_ends_leaves_no_task_and_spares_the_turn(end):
    async def main():
        async with Supervisor(drain_timeout=0) as s, asyncio.timeout(30):
            s.host("echo", lambda id: echo(hooks=Hooks(approve="defer")))
            handle = s.address("echo", "1").send("pay")
            while not await s.approvals():
                await asyncio.sleep(0.01)
            incoming, written = asyncio.Queue(), asyncio.Event()
            incoming.put_nowait({"type": "http.request"})

            async def write(message):
                written.set()
                if end == "send raises":
                    raise ConnectionResetError

            scope = {"type": "http", "method": "GET", "path": f"/handles/{handle.id}/events"}
            scope["headers"] = [(b"authorization", f"Bearer {TOKEN}".encode())]
            before = asyncio.all_tasks()
            request = asyncio.create_task(create_app(s, token=TOKEN)(scope, incoming.get, write))
            await written.wait()
            if end == "the server cancels":
                request.cancel()
            await asyncio.wait([request])
            assert request.cancelled() if end == "the server cancels" else not request.exception()
            assert asyncio.all_tasks() <= before
            assert len(await s.approvals()) == 1

    asyncio.run(main())


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['hypercorn'] = None; import retinue.cli; retinue.cli.main()"
    ran = subprocess.run([sys.executable, "-c", code, "serve", "x"], capture_output=True, text=True)
    assert ran.returncode == 2
    assert ran.stderr == "Error: Serving needs the serve extra. Run: pip install 'retinue[serve]'\n"


async def test_it_can_be_mounted_and_served_by_hypercorn_itself(s):
    s.host("echo", echo)
    site = Starlette(routes=[Mount("/team", create_app(s, token=TOKEN))])
    config, done = hypercorn.Config.from_mapping(bind="127.0.0.1:0", errorlog=None), trio.Event()

    async def serve(task_status):
        await hypercorn.trio.serve(
            site, config, shutdown_trigger=done.wait, task_status=task_status
        )

    async with trio.open_nursery() as nursery:
        [url] = await nursery.start(serve)
        async with client_for(f"{url}/team") as client:
            await settled(client, await send(client, "Hi", to="echo/a%2Fb"))
            assert (await client.get("/openapi.json")).json()["servers"] == [{"url": "/team"}]
            del client.headers["authorization"]
            assert (await client.get("/healthz")).status_code == 200
            assert (await client.get("/tree")).status_code == 401
        done.set()
    assert len(await s.address("echo", "a/b").history()) == 2


async def test_a_traceparent_continues_its_trace_and_no_other(spans, team):  # noqa: F811
    team.headers["traceparent"] = f"00-{7:032x}-{9:016x}-01"
    await settled(team, await send(team, "first"))
    del team.headers["traceparent"]
    await settled(team, await send(team, "second"))
    first, second = [span for span in spans() if span.name.startswith("invoke_agent")]
    assert (first.context.trace_id, first.parent.span_id) == (7, 9)
    assert second.parent is None
