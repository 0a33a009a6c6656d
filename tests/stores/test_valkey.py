"""Valkey servers, URLs and networks that are not as they should be."""

import itertools
import logging
import random
import re
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import trio

from retinue.stores import ops
from retinue.stores.ops import (
    BATCH_BYTES,
    Claim,
    Control,
    Cursor,
    Delete,
    Export,
    Import,
    ListAgents,
    Measure,
    Missed,
    Post,
    Posted,
    Read,
    ReadHistory,
    ReadTurns,
    Ready,
    Renew,
    Settlement,
    StoredAgent,
    Tell,
    Turn,
    Write,
)
from tests.stores.processes import (
    APPROVALS,
    DONE,
    A,
    B,
    C,
    ask,
    error_of,
    linked,
    post,
    refusal,
    running,
)
from tests.support.needs import missing
from tests.support.valkey import Valkey, free_port


class Proxy:
    """While `deaf`, it passes requests on and drops what comes back."""

    def __init__(self, target):
        self.target = target
        self.deaf = False
        self.edit = bytes
        self.pause = 0  # before each large piece

    async def relay(self, client):
        async def copy(source, sink):
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    await trio.sleep(self.pause if len(data) > 30_000 else 0)
                    if not (self.deaf and sink is client):
                        await sink.send_all(self.edit(data))
            nursery.cancel_scope.cancel()

        server = await trio.open_tcp_stream("127.0.0.1", self.target)
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(copy, client, server)
            nursery.start_soon(copy, server, client)


@pytest.fixture
async def proxy(server, valkey_url, nursery):
    proxy = Proxy(server.port)
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, proxy.relay, listeners)
    port = listeners[0].socket.getsockname()[1]
    proxy.url = valkey_url.replace(f":{server.port}/", f":{port}/") + "&patience=0.5"
    return proxy


async def test_a_retry_after_a_lost_reply_gets_the_same_answers_and_acts_once(proxy, valkey_url):
    async with running(proxy.url) as process, running(valkey_url) as other:
        lease = await process.start()
        batch = [Write(lease, entry=b"e"), post("i", B), Claim("kind", 1), ReadHistory(A)]
        batch += [Renew(lease), Write(lease, settlement=DONE), Renew(lease)]
        proxy.deaf = True
        await error_of(process.store.execute(3, batch), "STORE_UNAVAILABLE")
        assert (await other.do(Read("i"))).state == "running"
        proxy.deaf = False
        written, posted, (claimed,), after, *rest = await process.store.execute(3, batch)
        assert (written, posted, after.entries) == (True, Posted("new"), [b"e"])
        assert (claimed.payload, claimed.number, rest) == (b"\xffi", 1, [[], True, None])
        assert Missed() in process.notices
        assert await other.batch(Renew(claimed.lease), ReadHistory(A)) == [[], after]


async def test_a_retried_claim_leaves_out_a_turn_that_was_deleted_meanwhile(valkey_url):
    async with running(valkey_url) as process, running(valkey_url) as other:
        batch = [post("h"), post("i", B), Claim("kind", 9)]
        *_, claims = await process.store.execute(1, batch)
        await other.do(Delete(A))
        assert await process.store.execute(1, batch) == [Posted("new"), Posted("new"), claims[1:]]


async def test_a_remembered_reply_holds_no_text(server, valkey_url):
    secret, prefix = b"s3cret", valkey_url.rpartition("=")[2]
    control = Control("x", secret)
    async with running(valkey_url) as process:
        await process.turn("old", entry=secret, usage=secret)
        lease = await process.start()
        await process.batch(
            Write(
                lease, secret, secret, [secret], secret, [ops.Request("r", "approval", secret, 1)]
            ),
            Tell(A, control),
            Post(B, "kind", "i", secret, "f"),
            *(Claim("kind", 1), Renew(lease), APPROVALS, Read("h"), ReadHistory(A)),
            *(ReadTurns(A, 9), Export(A), ListAgents(9), ops.ReadOpen(["h"])),
            Write(lease, settlement=Settlement("done", secret, retry=secret)),
            Read("h"),
        )
    kept = server.command("--no-raw", "HGET", f"{prefix}:batch:{process.store.process}", "reply")
    assert "crashed" in kept and "s3cret" not in kept


async def test_a_reply_that_outlasts_the_timeout_comes_on_a_later_try(proxy, monkeypatch):
    monkeypatch.setattr("retinue.stores.valkey._TIMEOUT_SECONDS", 0.5)
    async with running(f"{proxy.url}&patience=30") as process:
        await process.do(Write(await process.start(), entry=bytes(1_000_000)))
        proxy.pause = 0.05
        assert "timed out" in await error_of(process.do(ReadHistory(A)), "STORE_UNAVAILABLE")
        async with linked(process) as link:
            assert (await link.do(ReadHistory(A))).entries == [bytes(1_000_000)]


async def test_large_writes_are_split_into_requests_that_the_server_takes(tmp_path):
    large = bytes(BATCH_BYTES // 2)
    with Valkey(tmp_path, "--proto-max-bulk-len", 2 * BATCH_BYTES) as server:
        async with running(server.url) as process:
            lease = await process.start()
            async with linked(process) as link:
                calls = [link.submit(Post(B, "kind", handle, large, "f")) for handle in "ijkl"]
                calls += [link.submit(Write(lease, entry=large)) for _ in range(4)]
                assert [await call.get() for call in calls] == [Posted("new")] * 4 + [True] * 4


async def test_a_batch_that_arrives_after_a_later_one_does_nothing(valkey_url):
    async with running(valkey_url) as process:
        await process.store.execute(2, [])
        await error_of(process.store.execute(1, [post("h")]), "STORE_UNAVAILABLE")
        assert await process.store.execute(3, [Read("h")]) == [None]


async def test_a_half_open_subscription_is_noticed_and_replaced(proxy, valkey_url):
    async with running(proxy.url) as process, running(valkey_url) as other:
        proxy.deaf = True
        await trio.sleep(2)
        proxy.deaf = False
        await process.hears(Missed())
        await other.do(post("h"))
        await process.hears(Ready())


async def test_a_server_that_never_answers_is_reported_and_can_be_cancelled(proxy):
    proxy.deaf = True
    assert "timed out" in await refusal(proxy.url, "STORE_UNAVAILABLE")
    with trio.move_on_after(0.1) as scope:
        async with running(proxy.url):
            pass
    assert scope.cancelled_caught


async def test_leases_and_journals_survive_a_restart_of_the_server(tmp_path):
    with Valkey(tmp_path) as server:
        async with running(server.url) as process, running(f"{server.url}?lease=0.05") as brief:
            lease, lapsed = await process.start(), await brief.start("i", B)
            await process.batch(Write(lease, entry=b"e"), post("j", C))
            server.kill()
            await error_of(process.do(Read("h")), "STORE_UNAVAILABLE")
            server.start()
            await process.hears(Missed())
            claims, journal, held = await process.batch(
                Claim("kind", 9), ReadHistory(A), Renew(lease)
            )
    assert [(it.lease.handle, it.crashed) for it in claims] == [("i", True), ("j", False)]
    assert (journal.entries, held) == ([b"e"], [])
    assert claims[0].lease.token > lapsed.token


async def test_a_server_that_is_loading_is_unavailable_and_not_unsafe(tmp_path):
    """While it reads its file, it reports `appendonly no`, and answers every 1,024 commands."""
    with Valkey(tmp_path, "--key-load-delay", 300) as server:
        async with running(server.url) as process:
            for n in range(15):
                await process.batch(*[post(f"{n}.{i}") for i in range(200)])
            server.kill()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.to_thread.run_sync, server.start)
                while "loading" not in await error_of(process.batch(), "STORE_UNAVAILABLE"):
                    await trio.sleep(0.01)
                server.command("CONFIG", "SET", "key-load-delay", 0)
            assert (await process.do(Read("14.199"))).state == "queued"


async def test_a_server_that_is_too_old_is_named(proxy):
    proxy.edit = lambda data: re.sub(rb"redis_version:\d", b"redis_version:6", data)
    assert "Redis 7" in await refusal(proxy.url, "INVALID_OPTIONS")


async def test_an_unreachable_server_is_named():
    url = f"valkey://127.0.0.1:{free_port()}/0"
    message = await refusal(url, "STORE_UNAVAILABLE")
    assert url in message and "refused" in message


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [("--appendonly", "no", "appendonly yes"), ("--maxmemory-policy", "allkeys-lru", "noeviction")],
)
async def test_a_server_that_could_lose_data_needs_unsafe(tmp_path, setting, value, named):
    with Valkey(tmp_path, setting, value, "--rename-command", "CONFIG", "") as server:
        assert named in await refusal(server.url, "STORE_UNSAFE")
        assert server.command("DBSIZE") == "0"
        async with running(f"{server.url}?unsafe=1") as process:
            assert await process.do(post("h")) == Posted("new")


@pytest.mark.parametrize("fsync", ["everysec", "no"])
async def test_accepted_means_on_disk_unless_the_url_asks_for_less(tmp_path, fsync):
    with Valkey(tmp_path, "--appendfsync", fsync) as server:
        for url in (server.url, f"{server.url}?fsync=always"):
            message = await refusal(url, "STORE_UNSAFE")
            assert "lacks `appendfsync always`" in message and "fsync=any" in message
        async with running(f"{server.url}?fsync=any") as process:
            assert await process.do(post("h")) == Posted("new")


@pytest.mark.parametrize("hidden", [(), ("--rename-command", "CONFIG", "")], ids=["acl", "gone"])
async def test_a_server_that_hides_its_settings_needs_them_stated_in_the_url(tmp_path, hidden):
    rules = ["shop", "on", ">pw", "~retinue:*", "&retinue:*", "+@all", "-@dangerous", "+info"]
    with Valkey(tmp_path, "--user", *rules, *hidden) as server:
        url = server.url if hidden else server.url.replace("//", "//shop:pw@")
        assert "?fsync=always" in await refusal(url, "STORE_UNSAFE")
        async with running(f"{url}?fsync=always") as process:
            assert await process.do(post("h")) == Posted("new")


@pytest.mark.parametrize(
    ("setting", "value", "is_waived"),
    [
        ("--appendonly", "no", True),
        ("--no-appendfsync-on-rewrite", "yes", True),
        ("--maxmemory-policy", "volatile-lru", False),
    ],
)
async def test_fsync_any_waives_the_disk_but_not_eviction(tmp_path, setting, value, is_waived):
    with Valkey(tmp_path, setting, value) as server:
        assert setting[2:] in await refusal(server.url, "STORE_UNSAFE")
        if is_waived:
            async with running(f"{server.url}?fsync=any") as process:
                assert await process.do(post("h")) == Posted("new")
        else:
            await refusal(f"{server.url}?fsync=any", "STORE_UNSAFE")


@pytest.mark.parametrize("database", ["0", "1"])
async def test_a_server_in_cluster_mode_is_named(tmp_path, database):
    with Valkey(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as server:
        url = f"{server.url[:-1]}{database}?unsafe=1"
        assert "cluster mode disabled" in await refusal(url, "INVALID_OPTIONS")


async def test_a_lease_lapses_in_its_own_length_after_the_clock_steps_back(server, valkey_url):
    prefix = valkey_url.rpartition("=")[2]
    async with running(f"{valkey_url}&lease=0.2") as dead, running(valkey_url) as alive:
        await dead.start()
        await alive.start("i", B)
        # This is what a clock that was an hour fast would have left.
        entry = server.command("HGET", f"{prefix}:agent:{A}", "entry")
        idle = (365 * 24 - 1) * 3600 * 1000
        server.command("XCLAIM", f"{prefix}:work:kind", "workers", "any", 0, entry, "IDLE", idle)
        server.command("HINCRBY", f"{prefix}:meta", "clock:kind", 3600 * 1000)
        assert await alive.do(Claim("kind", 9)) == []
        await trio.sleep(0.3)
        assert [each.lease.handle for each in await alive.do(Claim("kind", 9))] == ["h"]


async def test_not_every_claim_searches_a_great_many_leases(server, valkey_url):
    async with running(f"{valkey_url}&lease=0.2") as dead, running(f"{valkey_url}&lease=99") as s:
        await s.batch(*[post(str(n), f"kind/{n}") for n in range(601)])
        assert len(await s.do(Claim("kind", 600))) == 600
        server.command("CONFIG", "RESETSTAT")
        await dead.batch(*[Claim("kind", 1)] * 50)
        assert "xpending:calls=51," in server.command("INFO", "commandstats")  # 50 only count them
        await trio.sleep(0.3)
        assert [each.lease.handle for each in await s.do(Claim("kind", 9))] == ["600"]


async def test_a_full_server_takes_all_of_a_batch_or_none(tmp_path):
    with Valkey(tmp_path, "--maxmemory", "12mb") as server:
        async with running(server.url) as process:
            lease, accepted = await process.start(), []

            async def fill():
                while True:
                    accepted.extend(await process.batch(*[Write(lease, entry=bytes(9000))] * 50))

            assert "full" in await error_of(fill(), "STORE_UNAVAILABLE")
            server.command("CONFIG", "SET", "maxmemory", "0")
            assert len((await process.do(ReadHistory(A))).entries) == len(accepted) > 0


async def test_a_replica_is_reported_as_read_only(server, tmp_path):
    with Valkey(tmp_path, "--replicaof", "127.0.0.1", server.port) as replica:
        message = await refusal(replica.url, "STORE_UNAVAILABLE")
    assert "replica" in message


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("HSET {}:meta format 3", "STORE_FORMAT"),
        ("HSET {}:meta format mine", "STORE_CORRUPT"),
        ("HDEL {}:meta format", "STORE_CORRUPT"),
        ("SET {}:meta mine", "STORE_CORRUPT"),
    ],
)
async def test_data_of_another_format_is_left_untouched(server, valkey_url, command, code):
    prefix = valkey_url.rpartition("=")[2]
    async with running(valkey_url) as process:
        server.command(*command.format(prefix).split())
        before = server.command("KEYS", f"{prefix}:*")
        await error_of(process.do(post("h")), code)
    await refusal(valkey_url, code)
    assert set(server.command("KEYS", f"{prefix}:*").split()) == set(before.split())


@pytest.mark.parametrize("change", [("/0?", "/1?"), ("prefix=", "prefix=other")])
async def test_databases_and_prefixes_share_nothing(valkey_url, change):
    async with running(valkey_url) as one, running(valkey_url.replace(*change)) as stranger:
        async with running(valkey_url) as two:
            await one.do(post("h"))
            await two.hears(Ready())
        assert (await stranger.do(Read("h")), stranger.notices) == (None, [])


async def test_an_idle_agent_keeps_only_its_record_turns_and_indexes(server, valkey_url):
    prefix = valkey_url.rpartition("=")[2]
    async with running(valkey_url, retention=0.01) as process:
        lease = await process.start()
        ending = Settlement("failed", b"", b"again", entry=b"e", link=bytes(99), usage=bytes(99))
        await process.do(Write(lease, entry=b"e", note=b"n", events=[b"e"], settlement=ending))
        await trio.sleep(0.05)
        keys = server.command("KEYS", f"{prefix}:*").split()
        own, shared = (
            ["agent", "listed", "turns"],
            ["agents", "batch", "kinds", "meta", "shelf", "sizes"],
        )
        assert sorted(key.split(":")[1] for key in keys) == sorted(own + shared)
        assert server.command("OBJECT", "ENCODING", f"{prefix}:agent:{A}") == "listpack"


async def test_expired_handles_leave_their_indexes_under_steady_load(server, valkey_url):
    prefix = valkey_url.rpartition("=")[2]
    async with running(valkey_url, retention=0.01) as brief, running(valkey_url) as lasting:
        await lasting.turn("first", state="failed")
        await brief.turn("second", state="failed")
        await trio.sleep(0.05)
        await lasting.turn("third", state="failed")
    for index in ("failed:kind", f"settled:{A}"):
        assert server.command("ZRANGE", f"{prefix}:{index}", 0, -1).split() == ["first", "third"]


async def commands_for(server, work):
    server.command("CONFIG", "RESETSTAT")
    await work
    stats = re.findall(r"cmdstat_(\S+):calls=(\d+)", server.command("INFO", "commandstats"))
    return sum(int(calls) for name, calls in stats if name not in ("hello", "ping"))


async def test_the_work_of_an_operation_does_not_grow_with_the_store(server, valkey_url):
    counts = []
    for size in (1000, 10_000):
        agents = [StoredAgent(f"kind/new-{n}", 8, 0) for n in range(size)]
        agents += [StoredAgent(f"kind/ann%2F{n}", 7, 0) for n in range(9)]
        turns = [Turn(str(n), "done", n, b"e", b"c" if n % 10 == 5 else None) for n in range(size)]
        agents += [StoredAgent("long/1", 1, size, turns=turns[1:])]
        reads = [ReadHistory("long/1"), ReadTurns("long/1", 3, "9"), Measure(), ListAgents(3)]
        reads += [ListAgents(3, "kind", "idle", cursor=Cursor(8, "kind/new-5"))]
        async with running(f"{valkey_url}{size}") as process:
            await process.batch(*map(Import, agents))
            counts += [await commands_for(server, process.turn("h"))]
            counts += [await commands_for(server, process.batch(*reads))]
            for prefix in ("ann%2F", "an", "none"):  # They read no more than one shelf.
                assert await commands_for(server, process.do(ListAgents(3, prefix=prefix))) < 60
    assert counts[:2] == counts[2:]


async def test_no_work_grows_with_the_turns_and_sends_that_wait(server, valkey_url):
    counts = []
    for size in (20, 1000):
        async with running(f"{valkey_url}{size}") as process:
            *_, claims = await process.batch(
                *(post(f"later{n}", f"kind/idle{n}", delay=600) for n in range(size)),
                *(post(f"h{n}", f"{'kind' if n < size - 5 else 'rare'}/{n}") for n in range(size)),
                Claim("kind", size),
            )
            await process.batch(
                *(
                    Write(it.lease, asked=[asked], release=True, park=ops.Park(seconds=600))
                    for n, it in enumerate(claims)
                    for asked in [ask(f"r{n}", asked_at=n, tool="t", owner="o", timeout=600)]
                )
            )
            idle = Claim("kind", 9), ops.Fire(), ops.Forget(0), ops.Leased(), Measure()
            pages = [
                ops.ListRequests("approval", 3, kind=kind, tool=tool, owner=owner)
                for kind in (None, "rare")
                for tool in (None, "t", "u")
                for owner in (None, "o")
            ]
            counts += [await commands_for(server, process.batch(*idle, *pages))]
    assert counts[0] == counts[1]


async def test_prefixes_are_found_while_shelves_split_and_merge(server, valkey_url):
    prefix, chance = valkey_url.rpartition("=")[2], random.Random(0)
    agents = [
        StoredAgent(f"k/{n}", chance.randrange(50), 0, ended=chance.choice(["done", "failed"]))
        for n in chance.sample(range(4000), 4000)
    ]
    async with running(valkey_url) as process:
        await process.batch(*map(Import, agents))
        for left, shelves in [(4000, range(3, 9)), (300, range(2)), (0, [0])]:
            await process.batch(*(Delete(it.agent) for it in agents[left:]))
            assert int(server.command("ZCARD", f"{prefix}:shelves:k")) in shelves
            for start, ended in itertools.product(["1", "2", "3", "25", "9"], [None, "failed"]):
                found = await process.do(ListAgents(700, "k", ended, start, Cursor(40, "k/2")))
                wanted = [
                    (it.since, it.agent)
                    for it in agents[:left]
                    if it.agent[2:].startswith(start) and ended in (None, it.ended)
                ]
                beyond = sorted((place for place in wanted if place < (40, "k/2")), reverse=True)
                assert [(it.since, it.agent) for it in found] == beyond[:700]
    assert len(server.command("KEYS", f"{prefix}:*").split()) == 2


async def test_a_password_is_checked_and_never_shown(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    user = ["--user", "ann", "on", ">s3cret/@", "~retinue:*", "&retinue:*", "+@all"]
    with Valkey(tmp_path, "--requirepass", "s3cret", *user) as server:
        for login in (":s3cret@", "ann:s3cret%2F%40@"):
            async with running(server.url.replace("//", f"//{login}")) as process:
                await process.do(post("h"))
        for login in ("", ":s3cret-not@", "ann:s3cret@"):
            message = await refusal(server.url.replace("//", f"//{login}"), "STORE_DENIED")
            assert "password" in message and "s3cret" not in message
        url = server.url.replace("//", "//ann:s3cret%2F%40@")
        assert "prefix" in await refusal(f"{url}?prefix=other", "STORE_DENIED")
    assert "s3cret" not in caplog.text


async def test_tls_checks_the_certificate_and_its_name(tmp_path):
    if not shutil.which("openssl"):
        missing("needs openssl")
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*make.split(), *names], cwd=tmp_path, check=True, capture_output=True)
    port, ca = free_port(), f"?ca={tmp_path}/cert.pem"
    tls = ["--tls-cert-file", "cert.pem", "--tls-key-file", "key.pem", "--tls-auth-clients", "no"]
    with Valkey(tmp_path, "--tls-port", port, *tls):
        for scheme in ("rediss", "valkeys"):
            async with running(f"{scheme}://127.0.0.1:{port}{ca}") as process:
                assert await process.do(post(scheme)) == Posted("new")
        assert "certificate" in await refusal(f"rediss://127.0.0.1:{port}", "STORE_UNAVAILABLE")
        assert "mismatch" in await refusal(f"rediss://localhost:{port}{ca}", "STORE_UNAVAILABLE")
        await refusal(f"redis://127.0.0.1:{port}", "STORE_UNAVAILABLE")


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("redis://{}?prefx=a", "'prefx'"),
        ("redis://{}?prefix=", "prefix"),
        ("redis://{}?unsafe=yes", "0 or 1"),
        ("redis://{}?fsync=everysec", "always or any"),
        ("redis://{}?ca=ca.pem", "rediss://"),
        ("rediss://{}?ca=absent.pem", "absent.pem"),
        ("redis://{}/first", "must look like"),
        ("redis://:s3cret/x@{}", "%2F"),
        ("redis://ann:1?s3cret@{}", "%3F"),
        ("redis://", "must look like"),
    ],
)
async def test_a_bad_url_is_explained(server, url, named):
    message = await refusal(url.format(f"127.0.0.1:{server.port}"), "INVALID_OPTIONS")
    assert named in message and "s3cret" not in message


def test_without_coredis_the_error_names_the_extra():
    code = "import sys; sys.modules['coredis'] = None; import retinue.stores.valkey"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "RetinueError" in ran.stderr and "retinue[valkey]" in ran.stderr


async def test_a_notice_that_cannot_be_read_counts_as_missed(server, valkey_url):
    async with running(valkey_url) as process:
        server.command("PUBLISH", f"{valkey_url.rpartition('=')[2]}:0:{process.store.process}", "x")
        await process.hears(Missed())


async def test_a_value_that_cannot_be_read_is_reported_as_corrupt(server, valkey_url):
    async with running(valkey_url) as process:
        await process.do(post("h"))
        server.command("HSET", f"{valkey_url.rpartition('=')[2]}:handle:h", "state", "lost")
        await error_of(process.do(Read("h")), "STORE_CORRUPT")
