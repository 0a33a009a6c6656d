"""How long the turns of a killed worker stand still, with the default lease.

Run `python -m tests.chaos.takeover`.
"""

import statistics
import tempfile
from pathlib import Path

import trio

from retinue import Supervisor
from tests.chaos.audit import audit
from tests.chaos.fleet import fleet_of
from tests.chaos.log import Log, until
from tests.support.valkey import Valkey

KILLS = 5
CONVERSATIONS = 20


async def kill_and_time(fleet, log):
    """Seconds until each turn that died inside a tool has made its next model request."""
    worker = await until(
        lambda: next((each for each in fleet.workers.values() if log.in_flight(each.pid)), None)
    )
    worker.kill()
    killed_at = trio.current_time()
    await until(lambda: not worker.is_alive())
    turns, since = log.in_flight(worker.pid), len(log.lines("request"))
    await until(lambda: turns <= {line.turn for line in log.lines("request")[since:]})
    return trio.current_time() - killed_at if turns else None


async def measure(name, url, log):
    sent, delays = {str(id): {} for id in range(CONVERSATIONS)}, []
    async with fleet_of(url, log, *["shop"] * 3) as fleet, Supervisor(store=url) as s:
        while len(delays) < KILLS:
            for id, handles in sent.items():
                turn = f"{id}.{len(handles)}"
                handles[turn] = s.address("shop", id).send(turn)
            if delay := await kill_and_time(fleet, log):
                delays.append(delay)
            await audit(s, sent, log, paused=())
    print(f"{name}: median {statistics.median(delays):.1f} s, longest {max(delays):.1f} s")


async def main(folder):
    with Valkey(folder / "valkey") as server:
        urls = {"SQLite": f"sqlite:///{folder}/agents.db", "Valkey": server.url}
        for name, url in urls.items():
            with trio.fail_after(300):
                await measure(name, url, Log(folder / f"{name}.jsonl"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        trio.run(main, Path(folder))
