"""Several processes do everything at once to a few conversations, and then the rows must add up.

For a long run: python -m tests.postgres.crowd SECONDS [CONVERSATIONS]
"""

import random
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import trio

from retinue import Agent, Hooks, Message, RetinueError, Supervisor, Text, peer, tool
from retinue.stores import ops
from retinue.testing import ScriptedModel, call
from tests.postgres.kit import connected
from tests.stores.processes import DONE, ask, post, running
from tests.support.postgres import Postgres

PROCESSES, CALLERS = 3, 4

_OPEN = "FROM handles h WHERE h.agent = a.agent AND h.expires_at IS NULL"
_TURNS = "FROM turns t WHERE t.agent = a.agent"
_CONTROLS = "FROM items i WHERE i.role = 'control' AND i.handle"
_ASKED = "FROM requests r WHERE r.agent = a.agent AND role IN ('approval', 'result', 'action')"
FAULTS = {
    "queued": f"agents a WHERE queued <> (SELECT count(*) {_OPEN} AND h.state = 'queued')",
    "running": "agents a WHERE running IS DISTINCT FROM "
    f"(SELECT handle {_OPEN} AND h.state = 'running')",
    "turns": f"agents a WHERE turns <> (SELECT count(*) {_OPEN} AND is_listed "
    f"AND h.state <> 'delayed') + (SELECT count(*) {_TURNS} AND is_listed)",
    "through": "agents a WHERE through <> "
    f"(SELECT coalesce(max(number), 0) {_TURNS} AND entry IS NOT NULL)",
    "length": "agents a WHERE length <> (SELECT count(*) FROM journal j WHERE j.agent = a.agent)",
    "due": "agents WHERE running IS NULL AND (due IS NOT NULL) <> (queued > 0)",
    "parked": "agents a WHERE running IS NOT NULL AND due IS NULL AND (token IS NOT NULL OR NOT "
    "(is_waiting OR EXISTS (SELECT FROM items WHERE role = 'sleeper' AND name = a.running)))",
    "token": "agents WHERE token IS NOT NULL AND running IS NULL",
    "is_waiting": f"agents a WHERE is_waiting <> EXISTS (SELECT {_ASKED})",
    "a request without a turn": "agents a WHERE is_waiting AND "
    f"(running IS NULL OR EXISTS (SELECT {_CONTROLS} = running AND name = 'abort'))",
    "most_controls": "agents a WHERE most_controls < "
    f"(SELECT max((SELECT count(*) {_CONTROLS} = h.handle)) {_OPEN})",
    "a control after an abort": "items abort WHERE role = 'control' AND name = 'abort' "
    f"AND EXISTS (SELECT {_CONTROLS} = abort.handle AND i.serial > abort.serial)",
    "parked with a signal": "agents WHERE kind = 'kind' AND due IS NULL "
    f"AND EXISTS (SELECT {_CONTROLS} = running)",
    "payload": "handles WHERE expires_at IS NULL AND handle NOT IN "
    "(SELECT handle FROM items WHERE role = 'payload')",
    "items": "items WHERE role NOT IN ('again', 'retry') AND handle NOT IN "
    "(SELECT handle FROM handles WHERE expires_at IS NULL)",
    "events": "events WHERE handle NOT IN (SELECT handle FROM handles)",
    **{
        f"{table} without an agent": f"{table} WHERE agent NOT IN (SELECT agent FROM agents)"
        for table in ("handles", "turns", "journal", "requests")
    },
}


@tool(approval=True)
async def pay() -> str:
    """Pay."""
    return "Paid."


async def signal_and_wait(url, dice, until, conversations, done):
    """Makes a workflow's operations directly, on a kind that no supervisor hosts."""
    agents = [f"kind/{n}" for n in range(conversations)]
    async with running(url) as process:
        while trio.current_time() < until:
            agent, id = dice.choice(agents), dice.randbytes(8).hex()
            others = [post(id, agent), post(id, agent, delay=0.02), ops.Abort(agent, None, b"")]
            await process.do(dice.choice([*others, ops.Fire()]))
            done[await process.do(ops.Deliver(dice.choice(agents), ops.Control(id, b"x")))] += 1
            for claimed in await process.do(ops.Claim("kind", 1)):
                heard = [ops.Control(control.id, b"") for control in claimed.controls]
                if ops.Control(ops.Abort.ABORT, b"") in heard or dice.random() < 0.2:
                    await process.do(ops.Write(claimed.lease, settlement=DONE))
                else:
                    asked = [ask(f"{id}.timer", "action", timeout=dice.random() / 20)]
                    parking = {"release": True, "park": ops.Park()}
                    await process.do(
                        ops.Write(claimed.lease, absorbed=heard, asked=asked, **parking)
                    )
            await trio.sleep(dice.random() / 50)
        await process.batch(*map(ops.Delete, agents))


async def take_part(url, seed, seconds, conversations):
    """One process. It prints what it did."""
    dice, done = random.Random(seed), Counter()

    def anyone():
        return s.address("a", str(dice.randrange(conversations)))

    async def reply(request):
        await trio.sleep(dice.random() / 100)
        if request.messages[-1].results:
            return "Done."
        return dice.choice(["Yes.", "No.", call(pay), call("other", task="Help.")])

    def agent(id):
        tools = [pay, peer(anyone(), name="other", description="Ask another.")]
        return Agent(ScriptedModel(reply, record=False), tools=tools, hooks=Hooks(approve="defer"))

    async def act(name, address):
        match name:
            case "send" | "key":
                key = str(dice.randrange(3)) if name == "key" else None
                handle = address.send("Hi.", key=key)
                await handle.accepted()
                with trio.move_on_after(0.1):
                    await (await s.handle(handle.id)).result()
            case "steer":
                await address.steer("Also this.")
            case "decide":
                for request in await s.approvals():
                    await s.decide(request.id, True)
            case "rewind":
                for turn in (await address.turns(last=3))[:1]:
                    await address.rewind(turn.id)
            case "fork":
                await address.fork(anyone().id)
            case "reset":
                with trio.move_on_after(0.3):
                    await address.reset([Message("user", (Text("Anew."),))])
            case "list":
                [each async for each in s.conversations()]
            case _:
                await getattr(address, name)()

    async def caller(until):
        names = ["send", "key", "decide"] * 4 + ["steer", "clear", "stop", "rewind", "fork"]
        names += ["reset", "delete", "list", "history"]
        while trio.current_time() < until:
            try:
                await act(name := dice.choice(names), anyone())
                done[name] += 1
            except RetinueError as error:
                assert not error.code.startswith("STORE"), error
                done[error.code] += 1
            await trio.sleep(dice.random() / 50)

    async with Supervisor(store=url, retention=0.5, forget_after=0.3) as s:
        s.host("a", agent)
        async with trio.open_nursery() as nursery:
            until = trio.current_time() + seconds
            nursery.start_soon(signal_and_wait, url, dice, until, conversations, done)
            for _ in range(CALLERS):
                nursery.start_soon(caller, until)
        with trio.fail_after(30):  # All that was accepted must come to an end.
            while [c async for c in s.conversations() if c.state not in ("idle", "failed")]:
                with suppress(RetinueError):
                    await act("decide", None)
                await trio.sleep(0.05)
    print(dict(done))


def run(url, seconds, conversations):
    """Checks the rows all the while, since one query sees one moment."""
    code = (
        "import sys, trio; from tests.postgres.crowd import take_part; "
        f"trio.run(take_part, sys.argv[1], sys.argv[2], {seconds}, {conversations})"
    )
    root = Path(__file__).parents[2]
    with ExitStack() as stack:
        db, processes = stack.enter_context(connected(url)), []
        for seed in range(PROCESSES):
            command = [sys.executable, "-c", code, url, str(seed)]
            processes.append(process := stack.enter_context(subprocess.Popen(command, cwd=root)))
            stack.callback(process.kill)
        for process in processes:
            while process.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                if db.execute("SELECT to_regclass('arrivals')").fetchone()[0]:
                    for name, rows in FAULTS.items():
                        assert db.execute(f"SELECT * FROM {rows}").fetchall() == [], name
        assert [process.returncode for process in processes] == [0] * PROCESSES


if __name__ == "__main__":
    with Postgres() as server:
        run(server.store_url(), float(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 5)
        [count] = server.query(server.url(), "SELECT sum(deadlocks) FROM pg_stat_database")
        print(f"The server broke {count} deadlocks.")
