"""A Chat Completions server in a process of its own."""

import contextlib
import functools
import json
import subprocess
import sys

from tests.benchmarks.peers.sandbox import LOOPBACK, PROJECT

TOKEN = "tok "


def canned_frames(deltas):
    """One streamed completion, one HTTP chunk per SSE event."""

    def frame(payload):
        event = f"data: {payload}\n\n".encode()
        return b"%x\r\n%s\r\n" % (len(event), event)

    def chunk(**fields):
        head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 1700000000}
        return frame(json.dumps({**head, "model": "mock", **fields}, separators=(",", ":")))

    def choice(delta, finish=None):
        return chunk(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
    head += b"transfer-encoding: chunked\r\n\r\n"
    usage = {"prompt_tokens": 1, "completion_tokens": deltas, "total_tokens": deltas + 1}
    return [
        head + choice({"role": "assistant", "content": ""}),
        *[choice({"content": TOKEN})] * deltas,
        choice({}, "stop") + chunk(choices=[], usage=usage) + frame("[DONE]") + b"0\r\n\r\n",
    ]


def serve_mock():
    """Answer POST /DELTAS/GAP_MS/chat/completions. Prints its port; exits when stdin closes."""
    import asyncio

    frames_for = functools.cache(canned_frames)

    async def connection(reader, writer):
        endings = EOFError, ConnectionError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*endings):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
                deltas, gap_ms = map(int, head.split(b"/")[1:3])
                frames = frames_for(deltas)
                for piece in frames if gap_ms else [b"".join(frames)]:
                    await asyncio.sleep(gap_ms / 1000)
                    writer.write(piece)
                    await writer.drain()

    async def main():
        server = await asyncio.start_server(connection, LOOPBACK, 0, backlog=1024)
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.to_thread(sys.stdin.read)

    asyncio.run(main())


@contextlib.contextmanager
def mock_server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": PROJECT}
    with subprocess.Popen([sys.executable, "-m", __name__], **pipes) as process:
        yield f"http://{LOOPBACK}:{int(process.stdout.readline())}"


if __name__ == "__main__":
    serve_mock()
