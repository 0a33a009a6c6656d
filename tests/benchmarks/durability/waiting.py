"""What parked turns and timers cost, on PostgreSQL.

Run `python -m tests.benchmarks.durability.waiting [PARKED] [TIMERS]` on Linux, with
RETINUE_POSTGRES_BIN set. This process sends, and each worker is a process of its own. It raises if
a timer fires early or never, or if a worker runs more than its `max_running`.
"""

import argparse
import gc
import json
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import trio

from retinue import Agent, Hooks, Later, Supervisor, ToolContext, tool
from retinue.testing import ScriptedModel, call
from tests.benchmarks.durability.stores import field, postgres
from tests.benchmarks.durability.tables import print_table
from tests.benchmarks.durability.workload import KIND, converse, host

AT_ONCE = 20
IDLE_SECONDS = 20
SETTLE_SECONDS = 6
MAX_RUNNING = 50
DECISIONS = 100
MONTH = 30 * 86400


async def work(url):
    """Answers each line on standard input with its memory, and with what has happened since."""
    began, running = [], [0, 0]

    @tool(approval=True, approval_timeout=MONTH)
    async def refund() -> str:
        began.append(time.time())
        return "Refunded."

    async def sleep(ctx: ToolContext) -> Later:
        return Later(timeout=ctx.context["due"] - time.time())

    async def on_time(request):
        if request.messages[-1].text == "sleep":
            return call(sleep)
        began.append(time.time())
        running[:] = running[0] + 1, max(running[1], running[0] + 1)
        await trio.sleep(0.01)
        running[0] -= 1
        return "Good morning."

    careful = ScriptedModel(
        lambda r: "Done." if r.messages[-1].results else call(refund), record=False
    )
    timed, defer = ScriptedModel(on_time, record=False), Hooks(approve="defer")
    async with Supervisor(store=url) as s:
        host(s)
        s.host("careful", lambda id: Agent(careful, tools=[refund], hooks=defer))
        s.host("timed", lambda id: Agent(timed, tools=[sleep]), max_running=MAX_RUNNING)
        while await trio.to_thread.run_sync(sys.stdin.readline):
            gc.collect()
            status = Path(
                "/proc/self/status"
            ).read_text()  # The system may drop the rest of its RSS.
            mib = (field("RssAnon", status) + field("VmSwap", status)) / 1024
            print(json.dumps([mib, time.process_time(), began, running[1]]), flush=True)
            began.clear()


@contextmanager
def worker(store):
    def report():
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    command = [sys.executable, "-m", __spec__.name, "--worker", store.url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True) as process:
        report()
        yield report


def counts(store):
    with store.connect() as db:
        sql = "SELECT sum(calls), sum(shared_blks_hit + shared_blks_read) FROM pg_stat_statements"
        return map(float, db.execute(sql).fetchone())


async def idle(store, report):
    """A worker's MiB, and its statements, pages read and ms of CPU in a minute."""
    await trio.sleep(SETTLE_SECONDS)
    before = [*counts(store), 1000 * report()[1]]
    await trio.sleep(IDLE_SECONDS)
    mib, cpu, *_ = report()
    after = [*counts(store), 1000 * cpu]
    return [mib, *((b - a) * 60 / IDLE_SECONDS for a, b in zip(before, after, strict=True))]


async def spread(count, do):
    async def some(numbers):
        for number in numbers:
            await do(number)

    async with trio.open_nursery() as nursery:
        for first in range(AT_ONCE):
            nursery.start_soon(some, range(first, count, AT_ONCE))


async def until_it_waits(handle):
    async for event in handle.events():
        if hasattr(event, "request") or hasattr(event, "info"):
            return
    raise AssertionError("The turn did not wait.")


async def parked(s, store, count):
    async def warm_up():
        await spread(2000, lambda n: converse(s.address(KIND, f"{time.time()}-{n}"), 1))

    columns = {}
    with worker(store) as report:
        await warm_up()
        columns["None parked"] = await idle(store, report)
        await spread(count, lambda n: until_it_waits(s.address("careful", str(n)).send("go")))
        columns[f"It has parked {count:,}"] = await idle(store, report)
    with worker(store) as report:
        await warm_up()
        columns["The next worker"] = await idle(store, report)
        names = "Memory, MiB", "Statements a minute", "Pages read a minute", "CPU ms a minute"
        rows = [
            [name, none, *(cell for each in others for cell in (each, each / none))]
            for name, none, *others in zip(names, *columns.values(), strict=True)
        ]
        first, *others = columns
        print_table(["", first, *(cell for each in others for cell in (each, "Ratio"))], rows)
        await lists_and_decisions(s, report, count)


async def timed(call):
    began = time.perf_counter()
    return await call, 1000 * (time.perf_counter() - began)


async def lists_and_decisions(s, report, count):
    every, whole = await timed(s.approvals())
    assert len(every) == count
    waits = {"A page of 100": [], "A page of 100, by kind and tool": [], "One conversation's": []}
    waits["From a decision to its tool"] = []
    for request in every[:: max(1, count // DECISIONS)]:
        for times, call_ in zip(
            waits.values(),
            (
                lambda: s.approvals(limit=100, after=request),  # noqa: B023
                lambda: s.approvals("careful", tool="refund", limit=100, after=request),  # noqa: B023
                lambda: s.approvals(*request.path[0].split("/")),  # noqa: B023
            ),
            strict=False,
        ):
            times.append((await timed(call_()))[1])
        decided = time.time()
        assert await s.decide(request.id, True)
        await trio.sleep(0.1)
        while not (began := report()[2]):
            await trio.sleep(0.1)
        waits["From a decision to its tool"].append(1000 * (began[0] - decided))
    rows = [[name, statistics.median(times), max(times)] for name, times in waits.items()]
    print_table(["Wall ms", "Median", "Most"], [*rows, [f"All {count:,} requests", whole, None]])


async def timers(s, store, count):
    rows, lead = [], SETTLE_SECONDS + count / 100

    async def delay(n):
        await (
            s.address("timed", f"a{n}").send("wake", at=datetime.fromtimestamp(due, UTC)).accepted()
        )

    async def deadline(n):
        await until_it_waits(s.address("timed", f"b{n}").send("sleep", context={"due": due}))

    with worker(store) as report:
        for name, set_timer in (("Delayed sends", delay), ("Deadlines of parked turns", deadline)):
            due, fired = round(time.time() + lead), []
            await spread(count, set_timer)
            assert time.time() < due - 3, "They were not all set in time."
            await trio.sleep(due - time.time())
            with trio.fail_after(600):
                while len(fired) < count:
                    await trio.sleep(2)
                    *_, began, most = report()
                    fired += began
            assert len(fired) == count and min(fired) >= due and most <= MAX_RUNNING
            rows.append([name, count, min(fired) - due, max(fired) - due, most])
    header = [
        "Due together",
        "Fired",
        "The first, s late",
        "The last",
        f"At once, of {MAX_RUNNING}",
    ]
    print_table(header, rows)


async def measure(store, options):
    async with Supervisor(store=store.url) as s:
        if options.parked:
            await parked(s, store, options.parked)
        if options.timers:
            await timers(s, store, options.timers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parked", nargs="?", type=int, default=100_000)
    parser.add_argument("timers", nargs="?", type=int, default=10_000)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        trio.run(work, options.worker)
    else:
        with postgres() as store:
            trio.run(measure, store, options)
