"""`kill -9` before and after every write of one turn (G7)."""

import multiprocessing
import os
import signal
from collections import Counter
from functools import partial
from itertools import product

import anyio
import pytest

from retinue import (
    ApprovalRequested,
    Compacted,
    HandedOff,
    StepCompleted,
    Supervisor,
    ToolFinished,
    ToolStarted,
    TurnEnded,
    TurnStarted,
)
from tests.agents.kit import assert_sound, counts, requests
from tests.durable.kit import events_of
from tests.durable.resuming import dying, office, shop
from tests.durable.resuming.kit import is_unknown
from tests.support.needs import posix_only

pytestmark = posix_only("forks and signals")

IS_FULL = os.environ.get("RETINUE_CHAOS") == "full"
STRIDE = 1 if IS_FULL else 5  # It is odd, so that kills come both before and after writes.


@pytest.fixture
def new_store(request, tmp_path):
    if request.param == "sqlite":
        return lambda name: f"sqlite:///{tmp_path}/{name}.db?lease=3"
    if request.param == "postgres":
        postgres = request.getfixturevalue("postgres")
        return lambda name: f"{postgres.store_url()}&lease=3"
    server, run = request.getfixturevalue("valkey"), os.urandom(4).hex()
    return lambda name: f"{server.url}?lease=3&prefix=killed-{run}-{name}"


def is_killed(*arguments):
    """Whether a worker found a new place to die. Forks of one process spare each the imports."""
    forks = multiprocessing.get_context("forkserver")
    stores = ["retinue.stores.sqlite", "retinue.stores.valkey", "retinue.stores.postgres.store"]
    hosts = ["retinue.actors.guest", "anyio._backends._asyncio", "anyio._backends._trio"]
    forks.set_forkserver_preload(["pytest", __name__, *stores, *hosts])
    process = forks.Process(target=dying.serve_until_killed, args=arguments)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


async def resume(url, log, is_lax):
    """Finish the turn, check it, and return the effects whose outcome the models never learnt."""
    with anyio.fail_after(60):
        async with Supervisor(store=url) as s:
            handle = await shop.serve(s, log, is_lax)
            result, events = await handle.result(), await events_of(handle)
            assert result.unwrap() == "Billing is done."
            assert await s.approvals() == []
            customer = s.address("shop", "ana")
            assert_sound(result.turn.messages)
            assert_sound(history := await customer.history())
            assert [message.role for message in history] == ["user", "assistant"]
            [turn] = await customer.turns()
            assert (turn.messages, turn.usage) == (result.turn.messages, result.usage)
            assert (
                sum(each.requests for each in turn.usage.by_agent.values()) == turn.usage.requests
            )
            assert (await customer.ask("Who is there?")).unwrap() == "Billing is done."
    check_events(events, result)
    return check_effects(events, [line.split() for line in log.read_text().splitlines()])


def only(kind, events):
    return [event for event in events if isinstance(event, kind)]


def check_events(events, result):
    """The stored events tell of one turn, as if nothing had happened to it."""
    steps = only(StepCompleted, events)
    assert counts(result.usage) == requests(len(steps))
    assert len([step for step in steps if step.path[-1] != "compactor"]) == 10
    assert len(only(HandedOff, events)) == len(only(Compacted, events)) == 1
    begun, ended = [
        sorted(each.path for each in only(kind, events) if each.path[-1] != "compactor")
        for kind in (TurnStarted, TurnEnded)
    ]
    assert (len(begun), begun) == (3, ended)
    started = Counter(event.call.id for event in only(ToolStarted, events))
    assert started == Counter(event.result.call_id for event in only(ToolFinished, events))
    assert list(started.values()) == [1] * 15


def check_effects(events, effects):
    runs = Counter(what for what, _ in effects)
    results = {event.result.call_id: event.result for event in only(ToolFinished, events)}
    assert len({call_id for what, call_id in effects if what == "look_up"}) == 1
    unknown, asked = set(), {event.request.tool for event in only(ApprovalRequested, events)}
    for call in [event.call for event in only(ToolStarted, events)]:
        what, result = call.arguments.get("item", call.name), results[call.id]
        if what == "gift" and (what in asked or result.is_error):  # A kill can lose the event.
            assert (result.content, runs[what]) == ("The call was denied.", 0)
        elif what == "gift":  # The first worker died before it asked, and the lax one need not.
            assert runs[what] == 1
        elif what not in shop.EFFECTS:
            assert not result.is_error
        elif is_unknown(result):
            assert runs[what] <= 1, f"{what} ran twice"
            unknown.add(what)
        else:
            assert (result.content, runs[what]) == (what, 1), f"{what} did not run just once"
    return unknown


@pytest.mark.parametrize(
    ("new_store", "code", "host_loop", "stride"),
    [
        ("sqlite", "same code", "trio", 1),
        ("valkey", "same code", "trio", STRIDE),
        ("postgres", "same code", "trio", STRIDE),
        ("postgres", "code that has changed", "trio", STRIDE),
        ("sqlite", "same code", "asyncio", STRIDE),
    ],
    indirect=["new_store"],
)
def test_a_turn_survives_a_kill_at_every_write(new_store, tmp_path, code, host_loop, stride):
    killed = kill_everywhere(shop.serve, new_store, tmp_path, host_loop, stride=stride)
    print(len(killed), "kills")
    unknown = resume_all(partial(resume, is_lax=code != "same code"), killed, host_loop)
    assert set().union(*unknown) == shop.EFFECTS  # each was caught between its two records


@pytest.mark.parametrize(
    ("new_store", "host_loop"),
    [*product(["sqlite", "valkey", "postgres"], ["trio", "asyncio"])][: None if IS_FULL else 1],
    indirect=["new_store"],
)
@pytest.mark.usefixtures("quick_parking")
def test_a_turn_that_waits_survives_a_kill_at_every_write(new_store, tmp_path, host_loop):
    """Unless RETINUE_CHAOS=full, it dies only after the writes that open or end a wait."""
    places = "" if IS_FULL else "after waits"
    killed = kill_everywhere(office.serve_and_park, new_store, tmp_path, host_loop, places)
    resume_all(office.resume, killed, host_loop)
    print(len(killed), "kills")
    deaths = (tmp_path / "tried").read_text()
    assert all(f"waits: {part}" in deaths for part in ("asked", "park", "absorbed", "withdrawn"))


def kill_everywhere(serve, new_store, folder, host_loop, places="", stride=1):
    """The store and the log of each run that was killed."""
    killed, tried = [], folder / "tried"
    tried.touch()
    for run in range(250):
        url, log = new_store(run), folder / f"{run}.log"
        if not is_killed(serve, url, log, tried, host_loop, places, stride):
            return killed
        killed.append((url, log))
    pytest.fail("What the turn stores differs from run to run.")


def resume_all(resume, killed, host_loop):
    """Call this only once all have been killed, when most leases have run out."""
    left, results = iter(killed), []

    async def resume_some():
        for each in left:
            results.append(await resume(*each))

    async def main():
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(resume_some)

    anyio.run(main, backend=host_loop)
    return results
