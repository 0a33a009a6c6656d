"""`retinue store copy`."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import trio
from click.testing import CliRunner
from msgspec.structs import replace

from retinue import Agent, AgentAbortError, Later, ModelFailure, Supervisor, peer
from retinue.cli import main
from retinue.durable.copying import copy_store
from retinue.stores import ops
from retinue.testing import ScriptedModel, call
from tests.cli import screen
from tests.durable.kit import host, parked, parrot, raises_code, until
from tests.durable.moving import shop
from tests.durable.moving.kit import Place, check_goes_on
from tests.support.needs import posix_only
from tests.support.valkey import free_port

KINDS = ["sqlite", "valkey", "postgres"]
COPIED = "Copied and checked 15 conversations"


@pytest.fixture(scope="module")
def empty(request, tmp_path_factory):
    def url(kind):
        if kind == "postgres":
            return request.getfixturevalue("postgres").store_url()
        server = request.getfixturevalue("valkey") if kind == "valkey" else None
        return Place(tmp_path_factory.mktemp("store"), server).url

    return url


async def fill(url, **options):
    async with Supervisor(store=url, drain_timeout=0, **options) as s:
        await shop.fill(s, [])
        return await shop.histories(s)


@pytest.fixture(scope="module", params=KINDS)
def source(request, empty):
    """Its URL and its histories. No test changes it."""
    return (url := empty(request.param)), trio.run(fill, url)


def run(*arguments):
    ran = CliRunner().invoke(main, ["store", *arguments], catch_exceptions=False)
    return ran.exit_code, ran.output.strip()


@pytest.mark.parametrize("kind", KINDS)
def test_all_work_goes_on_in_the_copy(source, empty, kind):
    (url, histories), target = source, empty(kind)
    assert run("copy", url, target) == (0, f"{COPIED}.")
    trio.run(check_goes_on, target, histories)
    status, said = run("copy", url, target)
    assert (status, "which the source lacks or has otherwise" in said) == (2, True)


@pytest.mark.usefixtures("quick_parking")
@pytest.mark.parametrize(("one", "other"), list(zip(KINDS, KINDS[1:] + KINDS[:1], strict=True)))
async def test_parked_turns_timers_and_retries_go_on_in_the_copy(empty, one, other):
    url, target, asked = empty(one), empty(other), []
    flaky = ScriptedModel([ModelFailure("no", status=401), "second try"])

    async def sign(seconds: float) -> Later:
        asked.append(seconds)
        return Later(timeout=seconds)

    def host_all(s):
        host(s, "patient", call("sign", seconds=600), "signed", tools=[sign])
        host(s, "hasty", call("sign", seconds=1), "gave up", tools=[sign])
        clerk = peer(s.address("patient", "1"), name="clerk", description="Gets signatures.")
        host(s, "boss", call("clerk", task="go"), "done", tools=[clerk])
        s.host("parrot", parrot)
        s.host("flaky", lambda id: Agent(flaky))

    async with Supervisor(store=url) as s:
        host_all(s)
        failed = s.address("flaky", "1").send("go")
        assert not (await failed.result()).ok
        handles = [s.address(kind, "1").send("go") for kind in ("boss", "hasty")]
        await until(lambda: len(asked) == 2)
        await parked(s)
        before = await s.waiting("patient")
        handles += [s.address("parrot", "1").send(str(n), delay=n) for n in (1, 600)]
        await handles[-1].accepted()
    await copy_store(url, target, lambda *_: None)
    async with Supervisor(store=target) as s:
        host_all(s)
        assert await s.waiting("patient") == before
        assert await s.resolve(before[0].call_id, "yes")
        *soon, late = [await s.handle(handle.id) for handle in handles]
        answers = [(await each.result()).unwrap() for each in (*soon, await s.retry(failed.id))]
        assert answers == ["done", "gave up", "1", "second try"]
        assert len(await s.address("parrot", "1").turns()) == 1
        late.cancel()
        with pytest.raises(AgentAbortError):
            await late.result()
    assert sorted(asked) == [1, 600]


def test_a_source_of_format_1_is_left_as_it_is(old, empty):
    place, target = old.clone(), empty("postgres")
    before = place.contents()
    assert run("copy", place.url, target) == (0, f"{COPIED}.")
    assert run("copy", place.url, target) == (0, f"{COPIED}, of which 15 were there already.")
    assert run("copy", place.url, f"{place.url}&lease=3")[0] == 2
    assert place.contents() == before
    trio.run(check_goes_on, target, old.histories)


def test_a_copy_that_was_cut_short_goes_on(source, empty, monkeypatch):
    monkeypatch.setattr("retinue.durable.copying._TURNS_AT_ONCE", 1)
    (url, histories), target = source, empty("sqlite")

    async def begin():
        with trio.CancelScope() as scope:
            await copy_store(url, target, lambda _, done, total: done == 6 and scope.cancel())

    trio.run(begin)
    assert run("copy", url, target) == (0, f"{COPIED}, of which 6 were there already.")
    trio.run(check_goes_on, target, histories)


def test_the_same_store_is_refused_under_any_url(source):
    for target in (source[0], f"{source[0]}&lease=3"):
        status, said = run("copy", source[0], target)
        assert (status, "the same store" in said) == (2, True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_source_is_not_made_and_nor_is_the_target(empty, kind, tmp_path):
    url = empty(kind)
    for _ in range(2):
        status, said = run("copy", url, f"sqlite:///{tmp_path}/to.db")
        assert (status, "no store at FROM" in said) == (2, True)
    assert os.listdir(tmp_path) == []


def test_a_plain_path_is_refused():
    status, said = run("copy", "sqlite:///from.db", "to.db")
    assert (status, "TO must be a URL" in said) == (2, True)


async def test_a_source_with_a_worker_at_work_is_refused(empty, tmp_path):
    async with Supervisor(store=(url := empty("sqlite")), drain_timeout=0) as s:
        await shop.fill(s, [])
        with raises_code("CONFLICT", "running turns in the source"):
            await copy_store(url, f"sqlite:///{tmp_path}/to.db", print)
    assert os.listdir(tmp_path) == []


async def send(url, id):
    async with Supervisor(store=url) as s:
        await s.address("shop", id).send("Hello.").accepted()


@pytest.mark.parametrize(("stage", "id"), [("copying", "new"), ("checking", "ana")])
def test_a_source_that_changes_is_found_out(empty, stage, id):
    trio.run(fill, url := empty("sqlite"))

    def report(now, done, total):
        if (now, done) == (stage, total):
            with ThreadPoolExecutor() as pool:
                pool.submit(trio.run, send, url, id).result()

    with raises_code("CONFLICT", "source changed"):
        trio.run(copy_store, url, empty("sqlite"), report)


async def test_a_source_of_format_1_that_changes_is_found_out(old, empty):
    place = old.clone()

    def report(stage, *_):
        if stage == "checking" and not process.stdin.closed:
            assert process.communicate("\n")[0] == "accepted\n"

    with old.start(place, "idle") as process, raises_code("CONFLICT", "source changed"):
        assert process.stdout.readline() == "ready\n"
        await copy_store(place.url, empty("sqlite"), report)


async def test_a_copy_that_differs_is_found_out(source, empty, monkeypatch):
    def lossy(stored):
        return ops.Import(replace(stored, journal=stored.journal[:1]))

    monkeypatch.setattr(
        "retinue.durable.copying.ops", SimpleNamespace(**vars(ops) | {"Import": lossy})
    )
    with raises_code("CONFLICT", "differs between the two stores"):
        await copy_store(source[0], empty("sqlite"), lambda *_: None)


def test_a_handle_that_expires_meanwhile_is_no_difference(empty, monkeypatch):
    url, target = empty("sqlite"), empty("valkey")
    trio.run(partial(fill, url, retention=30))
    monkeypatch.setattr("retinue.stores.sqlite.SQLiteStore._now", lambda _: time.time() + ahead)
    ahead = 0

    def report(*_):
        nonlocal ahead
        ahead = 40

    assert trio.run(copy_store, url, target, report) == (15, 0)


@pytest.mark.parametrize("scheme", ["redis", "postgresql", "mysql"])
def test_no_password_is_shown(empty, scheme):
    good, secret = empty("sqlite"), f"{scheme}://user:hunter2@127.0.0.1:{free_port()}/0"
    trio.run(send, good, "first")
    for arguments in (
        ["copy", secret, good],
        ["copy", good, secret],
        ["copy", good, good, secret],
        [secret, good],
    ):
        status, said = run(*arguments)
        assert (status in (1, 2), "hunter2" in said) == (True, False), said


@posix_only("a pseudo-terminal")
@pytest.mark.parametrize("source", ["sqlite"], indirect=True)
def test_a_terminal_shows_a_bar_and_then_only_the_result(source, empty):
    with screen.terminal("store", "copy", source[0], empty("sqlite")) as terminal:
        assert terminal.finish() == 0
    assert (b"15/15" in terminal.raw, terminal.text) == (True, f"{COPIED}.")
