"""Many event streams at once: every event is checked, and the server's memory is read.

python -m tests.benchmarks.event_streams [--streams 1000] [--rounds 4] [--store URL]
"""

import argparse
import gc
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import h11
import trio

from retinue import Agent, Supervisor, Text, ToolContext
from retinue.models import Model, ModelResponse
from retinue.serve import create_app
from retinue.serve.server import Server
from retinue.testing import call
from tests.serve.kit import BEARER, TOKEN, events_in

DELTAS, REPORTS = 40, 10


async def host(store):
    """The server's process. It takes one order a line, and answers each with its memory."""

    class Counting(Model):
        async def respond(self, request, stream):
            if not request.messages[-1].results:
                await go.wait()
                return ModelResponse([call("report")])
            for number in range(DELTAS):
                stream.text(f"{request.messages[0].text}:{number}")
                await trio.sleep(0.01)
            return ModelResponse([Text("Done.")])

    async def report(ctx: ToolContext) -> str:
        """Report progress."""
        for number in range(REPORTS):
            ctx.emit(number)
            await trio.sleep(0.01)
        return "Reported."

    go, ids = trio.Event(), set()
    server = Server(await trio.open_tcp_listeners(0, host="127.0.0.1"))
    async with Supervisor(store=store) as s, trio.open_nursery() as nursery:
        s.host("count", lambda id: ids.add(id) or Agent(Counting(), tools=[report]))
        nursery.start_soon(server.run, create_app(s, token=TOKEN))
        print(server.url.rpartition(":")[2], flush=True)
        while order := (await trio.to_thread.run_sync(sys.stdin.readline)).strip():
            if order == "go":
                go.set()
            elif order == "forget":  # conversations are kept on purpose, so they are not counted
                go = trio.Event()
                while ids:
                    await s.address("count", ids.pop()).delete()
                await trio.sleep(6)  # hypercorn keeps a closed connection's tasks for up to 5 s
            print(json.dumps(memory()), flush=True)
        nursery.cancel_scope.cancel()


def memory():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "rss_mb": round(pages * resource.getpagesize() / 2**20),
        "cpu_s": round(time.process_time(), 1),
        "blocks": sys.getallocatedblocks(),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
    }


async def request(stream, method, path, body=b"", on_head=lambda: None):
    connection, content = h11.Connection(h11.CLIENT), b""
    headers = [*BEARER.items(), ("Host", "x"), ("Content-Length", str(len(body)))]
    head = h11.Request(method=method, target=path, headers=headers)
    for event in (head, h11.Data(body), h11.EndOfMessage()):
        await stream.send_all(connection.send(event))
    while not isinstance(event := connection.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            connection.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Response):
            assert event.status_code in (200, 202), event
            on_head()
        else:
            content += event.data
    return content.decode()


def check(name, events):
    """Exactly this turn's events, each once and in order."""
    seen = [data.get("text", data.get("progress", data["type"])) for _, data in events]
    assert seen == [
        *("turn_started", "step_completed", "tool_started", *range(REPORTS), "tool_finished"),
        *(f"{name}:{number}" for number in range(DELTAS)),
        *("step_completed", "turn_ended"),
    ], seen
    assert [number for number, _ in events if number] == list(range(1, REPORTS + 7))


async def measure(process, streams, rounds):
    port = int(process.stdout.readline())

    async def order(word):
        print(word, file=process.stdin, flush=True)
        return json.loads(await trio.to_thread.run_sync(process.stdout.readline))

    async def read(name, opened):
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            body = json.dumps({"input": name}).encode()
            sent = json.loads(await request(stream, "POST", f"/agents/count/{name}/messages", body))
            text = await request(
                stream, "GET", f"/handles/{sent['handle']}/events", b"", opened.set
            )
        check(name, events_in(text))

    for number, count in enumerate([1, *[streams] * rounds]):  # the first warms up
        async with trio.open_nursery() as nursery:
            all_opened = [trio.Event() for _ in range(count)]
            for index, opened in enumerate(all_opened):
                nursery.start_soon(read, f"{number}-{index}", opened)
            for opened in all_opened:
                await opened.wait()
            during, start = await order("go"), time.monotonic()
        took = time.monotonic() - start
        events = count * (DELTAS + REPORTS + 6)
        print(f"{count} streams, {events} events in {took:.1f} s; open {during}; after", end=" ")
        print(await order("forget"), flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--store")
    parser.add_argument("--host", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if options.host:
        trio.run(host, options.store)
        return
    command = [sys.executable, "-m", __spec__.name, "--host", *sys.argv[1:]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as own:
        trio.run(measure, own, options.streams, options.rounds)


if __name__ == "__main__":
    main()
