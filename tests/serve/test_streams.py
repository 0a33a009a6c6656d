import gc

import trio

from retinue.serve import responses, server
from tests.serve.kit import follow, raw_request, send, settled, until


async def no_stream_is_left():
    with trio.fail_after(50):
        while gc.collect() or any(type(each) is responses.EventStream for each in gc.get_objects()):
            await trio.sleep(0.05)


async def test_a_stream_is_live_numbered_and_resumes_after_any_event(team, tmp_path):
    handle = await send(team, "hold", context={"until": str(tmp_path / "go")})
    await until(team, handle, "tool_started")

    async def release(kind):
        (tmp_path / "go").touch()

    live = await follow(team, handle, release)
    assert [(number, data["type"]) for number, data in live] == [
        (1, "turn_started"),
        (2, "step_completed"),
        (3, "tool_started"),
        (4, "tool_finished"),
        (None, "text_delta"),
        (5, "step_completed"),
        (6, "turn_ended"),
    ]
    stored = [event for event in live if event[0]]
    for last in range(8):
        assert await follow(team, handle, after=last) == stored[last:]


async def test_line_breaks_in_text_forge_no_event(team):
    text = 'a\n\nid: 9\ndata: {"type": "x"}\r\r\u2028'
    await settled(team, handle := await send(team, text))
    _, (_, step), _ = await follow(team, handle)
    assert step["message"]["parts"][0]["text"] == text


async def test_a_reader_that_leaves_is_forgotten_and_the_turn_goes_on(team):
    await until(team, handle := await send(team, "hold"), "tool_started")
    await no_stream_is_left()
    assert (await team.get(handle)).json() == {"state": "running"}


async def test_a_reader_that_stalls_holds_up_no_agent_and_is_dropped(team, monkeypatch, tmp_path):
    monkeypatch.setattr(server, "WRITE_TIMEOUT", 2)
    await send(team, "hold", context={"until": str(tmp_path / "go")})
    handle = await send(team, "flood")
    async with await raw_request(team, f"{handle}/events") as stalled:
        assert (await stalled.receive_some()).startswith(b"HTTP/1.1 200")
        (tmp_path / "go").touch()
        assert (await settled(team, handle))["result"]["response"] == "Got: flooded"
        await no_stream_is_left()
        assert b"turn_ended" not in b"".join([chunk async for chunk in stalled])


async def test_a_quiet_stream_has_a_heartbeat(team, monkeypatch):
    monkeypatch.setattr(responses, "HEARTBEAT", 0.01)
    async with await raw_request(team, f"{await send(team, 'hold')}/events") as stream:
        seen = b""
        with trio.fail_after(50):
            while b"\r\n:\n\n" not in seen:
                seen += await stream.receive_some()
