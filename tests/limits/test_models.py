"""What a provider may send, and how long it may take. The protocols share this transport."""

import json

import pytest
import trio
import trio.testing

from retinue import RequestRetried, generate, stream
from retinue.models import ChatCompletions
from tests.limits.kit import KIB, MIB, let_pass, until
from tests.support.server import Response, json_response, serve

END = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
# Sizes are counted as the bytes arrive, so they are exact only to one read from the socket.
READ = 64 * KIB


def event(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


class Pieces(Response):
    """Its body is an iterable, so that the server holds little of it."""

    def pieces(self):
        return self.body


def model_at(server, **options):
    return ChatCompletions("any", base_url=server.url, api_key="", **options)


async def ask(*script):
    async with serve(*script) as server:
        return await generate(model_at(server), "Hi")


def busy(headers=None):
    return json_response(503, {"error": {"message": "Busy."}}, headers)


async def delays(clock, *script, **options):
    """The result and the wait before each retry, which the clock skips."""
    waits = []
    async with serve(*script) as server, stream(model_at(server, **options), "Hi") as handle:
        async for each in handle.events():
            if isinstance(each, RequestRetried):
                waits.append(each.delay)
                await trio.testing.wait_all_tasks_blocked()
                clock.jump(each.delay * 2)
        return await handle.result(), waits


@pytest.mark.memory(384)
async def test_an_event_has_32_mib():
    text = "x" * (32 * MIB - len(event("")) - len(END))
    assert (await ask(Pieces([event(text), END]))).response == text
    result = await ask(Pieces([event(text + "x" * 2 * READ), END]))
    assert result.error.type == "invalid_response"
    assert "an event is larger than 32 MiB" in result.error.message


def mebibytes(count):
    """A stream of exactly that size, and how many characters it says."""
    size = MIB - len(event(""))
    pieces = [event("x" * size)] * (count - 1) + [event("x" * (size - len(END))), END]
    return pieces, count * size - len(END)


@pytest.mark.memory(768)
async def test_a_response_may_have_256_mib():
    pieces, characters = mebibytes(256)
    assert (await ask(Pieces(pieces))).response.count("x") == characters


@pytest.mark.memory(768)
async def test_a_response_may_not_have_a_byte_more():
    result = await ask(Pieces([b"\n", *mebibytes(256)[0]]))
    assert result.error.type == "invalid_response"
    assert "larger than 256 MiB" in result.error.message


async def test_an_errors_body_is_read_to_1_mib_and_its_message_to_2_000_characters():
    def refusal(size):
        body = json.dumps({"error": {"type": "own", "message": "m" * 2001}}).encode().rjust(size)
        return Response(body, 400, "application/json")

    whole, cut = [(await ask(refusal(size))).error for size in (MIB, MIB + 1)]
    assert (whole.status, whole.type, whole.message) == (400, "own", "m" * 2000)
    assert cut.status == 400 and cut.type != "own"


async def test_a_request_is_retried_three_times(mock_clock):
    result, waits = await delays(mock_clock, *[busy()] * 3, Response(event("Hi") + END))
    assert (result.response, len(waits)) == ("Hi", 3)
    result, waits = await delays(mock_clock, *[busy()] * 4, Response(event("Hi") + END))
    assert (result.error.status, len(waits)) == (503, 3)


async def test_the_wait_doubles_from_half_a_second_to_8_with_a_quarter_of_jitter(mock_clock):
    _, waits = await delays(mock_clock, busy(), retries=7)
    for wait, least in zip(waits, [0.5, 1, 2, 4, 8, 8, 8], strict=True):
        assert least <= wait <= 1.25 * least


async def test_retry_after_is_obeyed_up_to_120_seconds(mock_clock):
    answer = Response(event("Hi") + END)
    result, (wait,) = await delays(mock_clock, busy({"retry-after": "120"}), answer)
    assert result.response == "Hi" and wait >= 120
    result, waits = await delays(mock_clock, busy({"retry-after": "121"}), answer)
    assert "asks for a wait of 121 seconds" in result.error.message and not waits


@pytest.mark.parametrize(("seconds", "fits"), [(599.9, True), (600.1, False)])
async def test_a_server_may_be_silent_for_600_seconds(mock_clock, seconds, fits):
    async def late(request):
        await trio.testing.wait_all_tasks_blocked()
        await let_pass(mock_clock, seconds)
        await trio.testing.wait_all_tasks_blocked()
        return Response(event("Hi") + END)

    async with serve(late) as server:
        result = await generate(model_at(server, retries=0), "Hi")
    assert result.response == "Hi" if fits else "silent for 600 seconds" in result.error.message


async def test_connecting_may_take_30_seconds(mock_clock):
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    url = f"https://127.0.0.1:{listener.socket.getsockname()[1]}"
    model = ChatCompletions("any", base_url=url, api_key="", retries=0)
    async with listener, stream(model, "Hi") as handle, await listener.accept() as connection:
        await connection.receive_some()  # the start of a handshake, which gets no answer
        await trio.testing.wait_all_tasks_blocked()
        await let_pass(mock_clock, 29.9)
        await trio.testing.wait_all_tasks_blocked(0.05)
        assert handle.state == "running"
        await let_pass(mock_clock, 0.2)
        await until(lambda: handle.state != "running")
        assert "silent for 30 seconds" in (await handle.result()).error.message
