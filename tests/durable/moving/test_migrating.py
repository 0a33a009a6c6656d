"""Stores that older releases have really written, opened by today's code."""

import json
import subprocess
import sys
import time

import pytest
import trio
from msgspec.structs import replace

from retinue import Supervisor
from retinue.durable.format_1 import conversations
from retinue.stores.ops import Export
from tests.durable.kit import raises_code
from tests.durable.moving import killed, shop
from tests.durable.moving.kit import check_goes_on, inputs
from tests.stores.processes import running
from tests.support.needs import posix_only
from tests.support.release import LAST_OF_FORMAT_1, RELEASE


def host(s):
    s.host("shop", lambda id: shop.make(id, []))


async def everything(url):
    async with Supervisor(store=url) as s:
        listed = sorted([(c.kind, c.id, c.state, c.turns) async for c in s.conversations()])
        turns = [[turn.id for turn in await s.address(*each[:2]).turns()] for each in listed]
        # Format 1 kept no times for them, so theirs are those of the migration.
        asked = [replace(each, since=None) for each in await s.approvals()]
        return listed, turns, await shop.histories(s), asked


@pytest.mark.parametrize("commit", [RELEASE, LAST_OF_FORMAT_1])
@pytest.mark.parametrize("kind", ["sqlite", "valkey"])
async def test_all_its_work_goes_on(written_by, kind, commit):
    old = written_by(kind, commit)
    await check_goes_on(old.clone().url, old.histories)


async def test_its_journals_become_transcripts(old):
    async with Supervisor(store=old.clone().url) as s:
        turns = {id: await s.address("shop", id).turns() for id in shop.SAID}
        for id in shop.SAID:
            shown = [message for turn in turns[id] for message in turn.messages]
            history = list(await s.address("shop", id).history())
            assert shown == history, id
        listed = {c.id: (c.state, c.turns, c.usage.requests) async for c in s.conversations()}

    def sends(id):
        keys = {handle: name.split()[1] for name, handle in old.ids.items()}
        return [(turn.messages[0].text, keys.get(turn.id)) for turn in turns[id]]

    assert sends("plain") == [("one", "0"), ("fail", "1"), ("one", "2"), ("two", "3")]
    assert sends("compacted") == [("Summary.", None), ("three", "2"), ("four", "3")]
    assert sends("seeded") == [
        ("seed", None),
        ("one", "0"),
        ("transfer_to_sales", "1"),
        ("two", "2"),
    ]
    assert sends("reset") == [("one", None), ("old", None), ("two", "1")]
    assert (sends("emptied"), sends("crashed")) == ([], [("one", "0"), ("charge", "1")])
    first, failed, *_ = turns["plain"]
    assert (first.status, first.usage.requests, first.error) == ("done", 1, None)
    assert (failed.status, failed.error.status) == ("failed", 401)
    assert first.started_at <= first.ended_at <= turns["plain"][3].ended_at
    assert 0 < time.time() - first.started_at.timestamp() < 3600
    assert turns["compacted"][-1].usage.requests == 1
    assert [listed[id] for id in ("compacted", "failed", "ana", "crashed", "cancelled")] == [
        ("idle", 3, 4),
        ("failed", 1, 1),
        ("waiting", 4, 0),
        ("running", 2, 1),
        ("queued", 1, 0),
    ]


async def test_its_conversations_can_be_continued_and_rewound(old):
    async with Supervisor(store=old.clone().url, drain_timeout=0) as s:
        host(s)
        seeded, reset, emptied = (s.address("shop", id) for id in ("seeded", "reset", "emptied"))
        assert (await seeded.ask("Who?")).unwrap() == "Sales here."
        await seeded.rewind(old.ids["seeded 1"])
        assert (await seeded.ask("three", key="2")).unwrap() == "Re: three"
        await reset.rewind((await reset.turns())[1].id)
        assert list(await reset.history()) == shop.exchange("one")
        await reset.reset(if_last=(await reset.turns())[0].id)
        await emptied.ask("two")
        assert list(await emptied.history()) == shop.exchange("two")


async def test_conversations_keep_their_places_in_the_queue(old):
    begun = []
    async with Supervisor(store=old.clone().url) as s:
        s.host("unhosted", lambda id: begun.append(id) or shop.make(id, []), max_running=1)
        await s.address("unhosted", "behind").ask("later", key="1")
    assert begun == ["queued", "cancelled", "behind"]


async def test_a_crash_is_counted_and_expiry_is_kept(old):
    place = old.clone()
    await everything(place.url)
    async with running(place.url) as process:
        settled, crashed = (await process.do(Export("shop/crashed"))).handles
    assert json.loads(crashed.notes[-1]) == [{"type": "resumes", "count": 1}]
    assert 0 < time.time() + 7 * 86400 - settled.expires_at / 1e6 < 3600


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("valkey", None), ("valkey", "queued"), ("sqlite", "begun"), ("sqlite", "failed twice")],
)
async def test_a_failed_key_runs_again_in_place_of_its_earlier_try(written_by, kind, mode):
    place = (old := written_by(kind, LAST_OF_FORMAT_1)).clone()
    if mode:
        with old.start(place, mode) as process:
            assert process.wait(60) == 0
    async with Supervisor(store=place.url, drain_timeout=0) as s:
        flaky = s.address("shop", "flaky")
        assert inputs(await flaky.turns()) == ["one", "flaky"]
        host(s)
        assert (await flaky.ask("flaky", key="1")).unwrap() == "Re: flaky"
        assert [turn.id for turn in await flaky.turns()] == [old.ids[f"flaky {n}"] for n in "01"]
        assert list(await flaky.history()) == shop.exchange("one") + shop.exchange("flaky")


async def test_a_damaged_journal_is_kept_and_stops_nothing_else(old):
    place = old.clone()
    if place.server:
        place.server.command("XADD", f"{place.name}:journal:shop/plain", "*", "entry", "[{")
    else:
        place.sql("UPDATE journal SET entry = '[{' WHERE agent = 'shop/plain' AND position = 3")
    async with Supervisor(store=place.url, drain_timeout=0) as s, running(place.url) as process:
        host(s)
        plain = s.address("shop", "plain")
        assert len(await s.address("shop", "seeded").history()) == 10
        with raises_code("STORE_CORRUPT"):
            await (handle := plain.send("three")).result()
        await plain.rewind(handle.id)
        for read in (plain.history, plain.turns):
            with raises_code("STORE_CORRUPT"):
                await read()
        journal = (await process.do(Export("shop/plain"))).journal
        assert (b"[{" in journal, b"Re: two" in b"".join(journal)) == (True, True)
        assert (await plain.ask("two", key="3")).unwrap() == "Re: two"
        await plain.reset()
        assert (await plain.ask("three")).unwrap() == "Re: three"


async def test_turns_whose_handles_have_expired_are_kept(old):
    place = old.clone()
    for id in (handle for name, handle in old.ids.items() if name.startswith(("plain", "comp"))):
        if place.server:
            place.server.command("DEL", f"{place.name}:handle:{id}", f"{place.name}:events:{id}")
        else:
            place.sql(f"UPDATE handles SET expires = 1 WHERE handle = '{id}'")
    async with Supervisor(store=place.url) as s:
        assert await shop.histories(s) == old.histories
        turns = await s.address("shop", "plain").turns()
        assert [turn.id for turn in turns] == [old.ids[f"plain {n}"] for n in range(4)]
        assert [turn.status for turn in turns] == ["done", "failed", "done", "done"]
        assert inputs(await s.address("shop", "compacted").turns()) == ["Summary.", "three", "four"]


async def test_a_live_worker_is_refused_and_a_dead_one_is_waited_out(old):
    place = old.clone()
    with old.start(place, "busy", lease=3) as worker:
        assert worker.stdout.readline() == "ready\n"
        with raises_code("STORE_FORMAT", "still running turns in it. Stop all those workers"):
            await everything(place.url)
        assert place.format == "1"
        assert worker.communicate("\n")[0] == "accepted\n"
    with raises_code("STORE_FORMAT", "holds a lease"):
        await everything(f"{place.url}&patience=0.5")
    assert len((await everything(place.url))[3]) == 3


async def test_an_idle_old_process_writes_nothing_afterwards(old):
    place = old.clone()
    with old.start(place, "idle") as process:
        assert process.stdout.readline() == "ready\n"
        before = await everything(place.url)
        assert process.communicate("\n")[0] == "STORE_FORMAT\n"
    assert await everything(place.url) == before


async def test_a_kill_before_the_vacuum_leaves_no_text_for_a_delete_to_miss(
    written_by, monkeypatch
):
    place = written_by("sqlite", RELEASE).clone()
    with monkeypatch.context() as patch:
        patch.setattr("retinue.stores.sqlite.vacuum", lambda db: None)
        await everything(place.url)
    async with Supervisor(store=place.url) as s:
        await s.address("shop", "compacted").delete()
    assert b"Summary." not in place.path.read_bytes()


@posix_only("the processes are forked")
async def test_a_kill_at_any_stage_loses_nothing(old):
    expected, places = (
        await everything(old.clone().url),
        [old.clone() for _ in range(8 if old.server else 20)],
    )
    untouched = places[0].contents()
    command = [sys.executable, killed.__file__, *(place.url for place in places)]
    stages = subprocess.check_output(command, text=True, timeout=120).split()
    formats = [place.format for place in places[: len(stages)]]
    if old.server:
        assert (stages[0], stages[-1], stages.count("write") > 3) == ("lock", "finish", True)
        assert formats == ["1.5"] * (len(stages) - 1) + ["2"]
    else:
        committed = stages.index("COMMIT") + 1
        assert {*stages} == {*killed.WRITES}
        assert [place.contents() for place in places[:committed]] == [untouched] * committed
        assert formats[committed:] == ["2"] * (len(stages) - committed)
    for place in places[: len(stages)]:
        assert await everything(place.url) == expected


async def test_processes_that_open_it_together_all_serve(old, monkeypatch):
    expected, place, found = await everything(old.clone().url), old.clone(), []
    monkeypatch.setattr("retinue.stores.format_1.valkey.PAGE", 2)

    async def open_it():
        found.append(await everything(place.url))

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(open_it)
    assert found == [expected] * 4


async def test_a_long_migration_does_not_use_up_the_patience_of_another(written_by, monkeypatch):
    place, has_begun = written_by("sqlite", RELEASE).clone(), []

    def slowly(old):
        has_begun.append(time.sleep(0.1))
        return conversations.upgrade(old)

    monkeypatch.setattr("retinue.durable.hosting.upgrade", slowly)
    monkeypatch.setattr("retinue.stores.sqlite._BUSY_SECONDS", 0.05)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(everything, place.url)
        while not has_begun:
            await trio.sleep(0.01)
        assert len((await everything(f"{place.url}&patience=0.7"))[3]) == 3


async def test_a_cancel_ends_the_migration_of_a_file_and_leaves_it_as_it_was(
    written_by, monkeypatch
):
    place = written_by("sqlite", RELEASE).clone()
    before = place.contents()

    def cancelling(old):
        trio.from_thread.run_sync(scope.cancel)
        return conversations.upgrade(old)

    monkeypatch.setattr("retinue.durable.hosting.upgrade", cancelling)
    monkeypatch.setattr("retinue.stores.format_1.sqlite.PAGE", 1)
    with trio.CancelScope() as scope:
        await everything(place.url)
    assert (scope.cancelled_caught, place.contents()) == (True, before)


async def test_nothing_is_left_of_a_conversation_that_is_then_deleted(old):
    place = old.clone()
    async with Supervisor(store=place.url) as s:
        host(s)
        for each in [each async for each in s.conversations()]:
            await s.address(each.kind, each.id).delete()
        if place.server:
            keys = place.server.command("KEYS", f"{place.name}:*").split()
            assert sorted(key.split(":")[1] for key in keys) == ["batch", "meta"]
        else:
            files = place.folder.glob(f"{place.name}.db*")
            left = subprocess.check_output([sys.executable, "-c", COUNT, *files], text=True)
            assert left == "0\n"


COUNT = "import sys; print(sum(open(f, 'rb').read().count(b'Re: ') for f in sys.argv[1:]))"
