"""Retinue's HTTP client is trio code, and here shares its thread with asyncio's and with httpx."""

import asyncio

import httpx
import pytest

from retinue import (
    AbortError,
    Agent,
    PromptCompactor,
    RequestRetried,
    Supervisor,
    Text,
    TextDelta,
    ToolContext,
    generate,
    stream,
)
from retinue.models import Fallback, Model, ModelResponse
from tests.hosts.kit import in_a_thread, on_each_loop, relaying, until
from tests.models.conftest import no_provider_settings, short_backoff  # noqa: F401
from tests.models.protocols.chat import half, model_at, says
from tests.models.protocols.every import PROTOCOLS
from tests.support.server import json_response, serve, sse

pytestmark = pytest.mark.usefixtures("short_backoff")

DOWN = json_response(503, {"error": {"message": "Overloaded"}})
STALL = sse(*half("So far"), then="stall")


class Logged(Model):
    """A user's model, which uses asyncio around one of Retinue's."""

    def __init__(self, inner, timeout=None):
        self.inner, self.timeout, self.log = inner, timeout, asyncio.Queue()

    async def respond(self, request, stream):
        try:
            async with asyncio.timeout(self.timeout):
                return await self.inner.respond(request, stream)
        except TimeoutError:
            return ModelResponse([Text("Too slow.")])
        finally:
            await asyncio.sleep(0.001)
            await self.log.put(len(request.messages))


@on_each_loop
async def test_every_protocol_streams_after_a_retry():
    for protocol in PROTOCOLS.values():
        with in_a_thread(serve(DOWN, protocol.says("Hello."))) as server:
            model = protocol.MODEL("small", base_url=server.url + protocol.BASE_PATH)
            async with stream(model, "Hi") as handle:
                events = [event async for event in handle.events()]
            assert (await handle.result()).unwrap() == "Hello."
            assert [e.text for e in events if isinstance(e, TextDelta)] == ["Hello."]
            assert sum(isinstance(event, RequestRetried) for event in events) == 1


@pytest.mark.parametrize("wrap", [lambda m: m, Logged, lambda m: Fallback(Logged(Fallback(m)))])
@on_each_loop
async def test_a_cancel_in_mid_stream_hangs_up_and_keeps_the_text(wrap):
    with in_a_thread(serve(STALL, says("Again."))) as server:
        async with Supervisor() as s:
            agent = s.spawn(Agent(wrap(model_at(server))))
            handle = agent.send("Hi")
            async for event in handle.events():
                if isinstance(event, TextDelta):
                    handle.cancel()
            with pytest.raises(AbortError) as aborted:
                await handle.result()
            assert aborted.value.partial.text == "So far"
            await until(server.hung_up.is_set)
            result = await agent.ask("Go on.")
            assert (result.unwrap(), result.usage.total_tokens) == ("Again.", 10)


@on_each_loop
async def test_a_users_timeout_around_a_model_ends_its_request():
    with in_a_thread(serve(sse(then="stall"))) as server:
        async with Supervisor() as s:
            agent = s.spawn(Agent(Logged(model_at(server), timeout=0.2)))
            assert (await agent.ask("Hi")).unwrap() == "Too slow."
            await until(lambda: server.hung_up.is_set() or not server.connections)


@on_each_loop
async def test_a_fallback_passes_from_a_wrapped_model_to_a_host_with_a_name():
    with in_a_thread(serve(DOWN)) as down, in_a_thread(serve(says("Here."))) as up:
        up.url = up.url.replace("127.0.0.1", "localhost")
        first = Logged(model_at(down, retries=1))
        result = await generate(Fallback(first, model_at(up)), "Hi")
    assert (result.unwrap(), len(down.requests), first.log.qsize()) == ("Here.", 2, 1)


@on_each_loop
async def test_a_summary_counts_in_its_turn():
    with in_a_thread(serve(says("Lamps. " * 400), says("About lamps."), says("Yes."))) as server:
        compactor = PromptCompactor(Logged(model_at(server)), threshold_tokens=500)
        async with Supervisor() as s:
            agent = s.spawn(Agent(model_at(server), compactor=compactor))
            await agent.ask("Tell me about lamps.")
            result = await agent.ask("Is that so?")
    assert (result.unwrap(), result.usage.requests) == ("Yes.", 2)
    assert "About lamps." in agent.messages[0].text and len(agent.messages) == 3


async def fetch(text: str, ctx: ToolContext) -> str:
    """Post to the application's own service."""
    return (await ctx.deps.post("/", json=text)).json()


@on_each_loop
async def test_tools_share_the_applications_httpx_client_and_an_abort_frees_its_connection():
    def service(request):
        return STALL if request.json == "stall" else json_response(200, request.json.upper())

    with in_a_thread(serve(service)) as server:
        options = {"limits": httpx.Limits(max_connections=1), "trust_env": False, "timeout": 60}
        async with httpx.AsyncClient(base_url=server.url, **options) as client, Supervisor() as s:
            agents = [s.spawn(relaying(fetch, deps=client)) for _ in range(5)]
            assert (await client.post("/", json="app")).json() == "APP"
            stalled = agents[0].send("stall")
            await until(lambda: len(server.requests) == 2)
            asks = asyncio.gather(*(agent.ask("tool") for agent in agents))
            stalled.cancel()
            assert [result.unwrap() for result in await asks] == ["TOOL"] * 5
        assert server.connections == 2
