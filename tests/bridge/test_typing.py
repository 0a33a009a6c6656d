import subprocess
import sys
from pathlib import Path

# Under --strict an ignore that hides nothing is an error, so each one marks a use that must fail.
PROGRAM = """
from typing import assert_type

import msgspec

from retinue import Action, Actor, Agent, ApprovalRequest, Event, Message, Team, Workflow, peer
from retinue.bridge import AgentProxy, Async, Bridge


class City(msgspec.Struct):
    name: str


async def main(
    agent: Agent, counter: Actor[int, str], team: Team, trip: Workflow[City, int]
) -> None:
    Bridge(stor="x")  # type: ignore[call-arg]
    async with Bridge(store="sqlite:///a.db") as s:
        proxy = s.group("g").spawn(agent)
        assert_type(proxy, AgentProxy[Async])
        assert_type((await proxy.ask("?", output=City)).unwrap(), City)
        assert_type((await proxy.send("?").result()).unwrap(), str)
        assert_type(await proxy.compact(), bool)
        assert_type(proxy.clear(keep_running=True), int)
        proxy.clear(keep=True)  # type: ignore[call-arg]
        async for event in proxy.steer("?").events():
            assert_type(event, Event)
        assert_type(await s.spawn(counter).ask(1), str)
        await s.spawn(counter).ask("1")  # type: ignore[arg-type]
        address = s.address("a", "1")
        assert_type((await address.ask("?", key="k", output=City)).unwrap(), City)
        assert_type(await address.history(), tuple[Message, ...])
        assert_type((await (await s.handle("h", City)).result()).unwrap(), City)
        assert_type(await s.approvals(), list[ApprovalRequest])
        peer(proxy, description="?"), peer(address, description="?")
        await s.remove(proxy)
        team.host(s)
        runs = s.spawn(trip)
        assert_type((await runs.ask(City("Oslo"))).unwrap(), int)
        assert_type(await runs.send(City("Oslo")).actions(), list[Action])
        assert_type(await runs.signal("go", 1, key="k"), bool)
        assert_type(await address.signal("go"), bool)
        runs.send("Oslo")  # type: ignore[call-overload]
        peer(runs, description="?")


def script(agent: Agent, counter: Actor[int, str], trip: Workflow[City, int]) -> None:
    with Bridge() as s:
        proxy = s.spawn(agent)
        assert_type(proxy.ask("?", output=City).unwrap(), City)
        assert_type(proxy.send("?", output=list[City]).result().unwrap(), list[City])
        assert_type(next(proxy.send("?").events()), Event)
        assert_type(s.spawn(counter).send(1).result(), str)
        assert_type(s.address("a", "1").steer("?").cancel(), bool)
        assert_type(s.decide("id", True), bool)
        runs = s.spawn(trip)
        assert_type(runs.ask(City("Oslo")).unwrap(), int)
        assert_type(runs.send(City("Oslo"), output=float).result().unwrap(), float)
        assert_type(runs.send(City("Oslo")).actions(), list[Action])
        assert_type(runs.signal("go"), bool)
        assert_type(s.address("a", "1").signal("go"), bool)
"""


def test_the_proxies_are_typed_in_both_modes(tmp_path, mypy_cache):
    (tmp_path / "program.py").write_text(PROGRAM)
    app = Path(__file__).with_name("chat_app.py")
    command = [sys.executable, "-m", "mypy", "--strict", "program.py", app]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
