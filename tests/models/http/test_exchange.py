import gc

import pytest
import trio

from retinue import Agent, AgentAbortError, Supervisor, TextDelta, generate
from tests.models.protocols.chat import USAGE, ask, delta, model_at, says, whole
from tests.support.server import Response, json_response, serve, sse

HALF = delta(content="Half")


@pytest.fixture(autouse=True)
def collect_abandoned_generators():
    yield
    gc.collect()


@pytest.mark.parametrize(
    ("response", "kind", "words"),
    [
        (sse(), "incomplete_stream", "ended before"),
        (None, "connection", "disconnected"),
        (sse(HALF, then="stall"), "timeout", "silent for 0.5 seconds"),
        (json_response(200, {"error": {"message": "No", "code": 402}}), "402", "No"),
        (Response(b"", 307, headers={"location": "/elsewhere"}), None, "HTTP 307"),
        (Response(b"\xff" * 2**21, 400, then="stall"), None, "HTTP 400"),
        (Response(b"[" * 10**5, 400), None, "HTTP 400"),
        (whole(HALF, '{"choices": [', then="stall"), "invalid_response", "cannot be read"),
        (whole(HALF, delta(content=5)), "invalid_response", "content"),
        (whole('{"error":' + "[" * 10**5), "invalid_response", "nested"),
        (whole(HALF, headers={"content-encoding": "gzip"}), "connection", "failed"),
    ],
)
async def test_a_broken_response_is_a_failure_and_never_a_short_answer(response, kind, words):
    result, _ = await ask(response, model={"retries": 0, "timeout": 0.5})
    assert result.error.type == kind
    assert words in result.error.message
    assert len(result.error.message) <= 2000


@pytest.mark.parametrize(
    ("limit", "body", "words"),
    [
        ("MAX_EVENT", b"data: " + b"x" * 2**21, "an event is larger than 1 MiB"),
        ("MAX_RESPONSE", sse(*[delta(content="x" * 2**15)] * 64).body, "it is larger than 1 MiB"),
    ],
    ids=["event", "response"],
)
async def test_an_endless_stream_is_refused(monkeypatch, limit, body, words):
    monkeypatch.setattr(f"retinue.models.http.exchange.{limit}", 2**20)
    result, _ = await ask(Response(body, then="stall"))
    assert words in result.error.message


@pytest.mark.parametrize("then", ["stall", "cut"])
async def test_a_whole_answer_stands_whatever_the_connection_does_next(then):
    result, requests = await ask(says("Hello", then=then))
    assert (result.response, result.usage.total_tokens, len(requests)) == ("Hello", 10, 1)


async def test_text_is_utf8_however_it_is_labelled_or_split():
    text = "é\u2028日本🙂" * 40
    body = f'\ufeffdata: {{"choices":[{{"delta":{{"content":"{text}"}}}}]}}\r\n\r\ndata: [DONE]\n\n'
    label = "Text/Event-Stream; charset=latin-1"
    result, _ = await ask(Response(body.encode(), content_type=label, seed=3))
    assert result.response == text


async def test_a_connection_is_reused_and_closes_with_the_supervisor():
    async with serve(says("Hello")) as server:
        async with Supervisor() as s:
            for _ in range(3):
                await s.spawn(Agent(model_at(server))).ask("Hi")
            assert not server.hung_up.is_set()
        await server.hung_up.wait()
    assert server.connections == 1


async def test_more_streams_than_one_client_takes_run_at_once():
    all_arrived = trio.Event()

    async def answer(request):
        if len(server.requests) == 120:
            all_arrived.set()
        await all_arrived.wait()
        return says("Hello")

    async with serve(answer) as server, Supervisor() as s:
        model = model_at(server)
        handles = [s.spawn(Agent(model)).send("Hi") for _ in range(120)]
        assert {(await handle.result()).response for handle in handles} == {"Hello"}


async def test_a_cancel_in_mid_stream_hangs_up_and_keeps_text_and_usage():
    async with serve(sse(USAGE, HALF, then="stall"), says("Again")) as server, Supervisor() as s:
        agent = s.spawn(Agent(model_at(server, max_concurrency=1)))
        handle = agent.send("Hi")
        async for event in handle.events():
            if isinstance(event, TextDelta):
                handle.cancel()
        with pytest.raises(AgentAbortError) as caught:
            await handle.result()
        await server.hung_up.wait()
        assert (caught.value.partial.text, caught.value.usage.total_tokens) == ("Half", 10)
        assert (await agent.ask("Hi")).response == "Again"


@pytest.mark.parametrize("ticks", range(0, 90, 3))
async def test_a_cancel_at_any_point_leaves_the_model_usable(ticks):
    async with serve(says("Hello", seed=1)) as server, Supervisor() as s:
        agent = s.spawn(Agent(model_at(server, max_concurrency=1, retries=0)))
        agent.send("Hi")
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        agent.clear()
        assert (await agent.ask("Hi")).response == "Hello"


async def test_a_server_that_is_down_is_named():
    async with serve() as server:
        model = model_at(server, retries=0)
    error = (await generate(model, "Hi")).error
    assert (error.type, error.status) == ("connection", None)
    assert server.url.removeprefix("http://") in error.message
