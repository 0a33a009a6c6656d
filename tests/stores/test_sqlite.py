"""What is particular to SQLite: its files, their locks, and erasing deleted text."""

import os
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import trio

from retinue import Agent, Instruct, RetinueError, Supervisor, Team
from retinue.models import ChatCompletions
from retinue.stores.ops import Missed, Posted, Read, Write
from retinue.testing import ScriptedModel, call
from tests.durable.kit import raises_code
from tests.stores.processes import DONE, Process, error_of, post, refusal, running
from tests.support.needs import posix_only
from tests.teams.kit import ask, results, user_of

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agents.db"


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


# Files that are not as they should be


@posix_only("file modes")
async def test_a_file_is_private_and_keeps_what_was_accepted(sqlite_url, path):
    async with running(sqlite_url) as process:
        await process.do(post("h"))
    assert path.stat().st_mode & 0o077 == 0
    async with running(sqlite_url) as process:
        assert (await process.claim()).lease.handle == "h"


async def test_processes_that_start_together_share_a_new_file(sqlite_url):
    answers = []

    async def start():
        async with running(sqlite_url) as process:
            answers.append((await process.do(post("h"))).status)

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(start)
    assert sorted(answers) == ["known"] * 5 + ["new"]


async def test_a_folder_that_does_not_exist_is_named(tmp_path):
    message = await refusal(f"sqlite:///{tmp_path}/absent/a.db", "STORE_UNAVAILABLE")
    assert "absent" in message and "No such file or directory" in message


@pytest.mark.parametrize(
    "make",
    [lambda path: path.write_text("a,b\n" * 100), lambda path: sql(path, "CREATE TABLE mine (x)")],
)
async def test_a_file_of_someone_else_is_left_untouched(sqlite_url, path, make):
    make(path)
    before = path.read_bytes()
    await refusal(sqlite_url, "STORE_CORRUPT")
    assert path.read_bytes() == before


async def test_a_newer_format_is_left_untouched(sqlite_url, path):
    async with running(sqlite_url) as process:
        sql(path, "PRAGMA user_version = 3")
        await error_of(process.do(post("h")), "STORE_FORMAT")
    before = path.read_bytes()
    assert "format 3" in await refusal(sqlite_url, "STORE_FORMAT")
    assert (path.read_bytes(), sql(path, "SELECT * FROM handles")) == (before, [])


async def test_damaged_pages_are_reported(sqlite_url, path):
    async with running(sqlite_url) as process:
        await process.do(post("h"))
    overwrite(path, 4096, b"\xaa" * 4096 * 4)
    async with running(sqlite_url) as process:
        assert "malformed" in await error_of(process.do(post("i")), "STORE_CORRUPT")


async def test_a_read_only_file_is_reported(sqlite_url, path):
    async with running(sqlite_url):
        pass
    overwrite(path, 18, b"\x03")  # the header's way to say so, which binds root too
    async with running(sqlite_url) as process:
        assert "readonly" in await error_of(process.do(post("h")), "STORE_UNAVAILABLE")


async def test_a_locked_file_takes_the_write_once_it_is_free(sqlite_url, path):
    async with running(sqlite_url) as process:
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN IMMEDIATE")
            assert "locked" in await error_of(process.do(post("h")), "STORE_UNAVAILABLE")
        assert await process.do(post("h")) == Posted("new")


async def test_opening_waits_for_a_lock_as_long_as_its_patience(sqlite_url, path, nursery):
    async with running(sqlite_url):
        pass
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        patient = Process(sqlite_url)
        async with trio.open_nursery() as opening:
            opening.start_soon(nursery.start, patient.store.run)
            message = await refusal(f"{sqlite_url}&patience=2.5", "STORE_UNAVAILABLE")
            other.rollback()
    assert "database is locked" in message
    assert await patient.do(post("h")) == Posted("new")


async def test_work_can_be_claimed_after_the_clock_is_set_back(sqlite_url, monkeypatch):
    async with running(sqlite_url) as process:
        await process.do(post("h"))
        monkeypatch.setattr("time.time", lambda: 1e9)
        assert (await process.claim()).lease.handle == "h"


async def test_a_full_disk_takes_none_of_a_batch(sqlite_url):
    async with running(sqlite_url) as process:
        lease = await process.start()
        process.store._db.execute("PRAGMA max_page_count = 1")
        batch = process.batch(post("i"), Write(lease, entry=bytes(100_000)))
        assert "full" in await error_of(batch, "STORE_UNAVAILABLE")
        assert await process.do(Read("i")) is None


async def test_expired_handles_leave_the_file(sqlite_url, path):
    async with running(sqlite_url, retention=0) as process:
        await process.do(Write(await process.start(), events=[b"e"], settlement=DONE))
    async with running(sqlite_url) as process:
        await process.batch()
    assert sql(path, "SELECT handle FROM handles UNION SELECT handle FROM events") == []


@pytest.mark.parametrize("notice", ["x'c1'", "'text'"])
async def test_a_notice_that_cannot_be_read_counts_as_missed(sqlite_url, path, notice):
    async with running(sqlite_url) as process:
        with closing(sqlite3.connect(path, timeout=60)) as db, db:
            db.execute(
                f"INSERT INTO notices VALUES (NULL, ?, 9e9, {notice})", [process.store.process]
            )
        await process.hears(Missed())


# Nothing else opens a store's files


def echo(id):
    return Agent(ScriptedModel(lambda request: request.messages[-1].text))


def elsewhere(code, *arguments):
    """What another process prints. To open a store's file in this one would drop its locks."""
    command = [sys.executable, "-c", f"import pathlib, sqlite3, sys; {code}", *map(str, arguments)]
    return subprocess.check_output(command)


def all_bytes(path):
    code = "[sys.stdout.buffer.write(pathlib.Path(each).read_bytes()) for each in sys.argv[1:]]"
    return elsewhere(code, *path.parent.glob(f"{path.name}*"))


def is_locked(path):
    """A visitor that finds no lock takes itself for the last user, and removes the WAL."""
    code = "db = sqlite3.connect(sys.argv[1]); db.execute('PRAGMA user_version'); db.close()"
    elsewhere(code, path)
    return Path(f"{path}-wal").exists()


def names_of(path):
    folder = path.parent
    (folder / "sub").mkdir()
    names = [f"sub/../{path.name}", f"{path.name}-journal"]
    for number, suffix in enumerate(["", "-wal", "-shm"]):
        if (file := Path(f"{path}{suffix}")).exists():
            (folder / f"soft{number}").symlink_to(file)
            (folder / f"hard{number}").hardlink_to(file)
            names += [file.name, f"soft{number}", f"hard{number}"]
    return names


async def assert_refused(folder, names):
    tools = {
        "read_file": {},
        "search_files": {"text": "a"},
        "write_file": {"content": "a"},
        "edit_file": {"old": "a", "new": "b"},
    }
    calls = [call(tool, path=name, **more) for tool, more in tools.items() for name in names]
    calls.append(call("write_file", path="agents.db-journal/a", content=""))
    turn = (await ask(user_of(folder, *calls), approve=lambda request: True)).turn
    contents = [each.content for each in results(turn)]
    assert [each for each in contents if not re.search("to a store|No such file", each)] == []
    assert not (folder / "agents.db-journal").exists()
    for name in names:
        with pytest.raises(RetinueError, match="belongs to a store"):
            Instruct("Read it.", files=[folder / name])


async def test_nothing_opens_the_files_of_this_processs_store(path, tmp_path):
    async with Supervisor(store=f"sqlite:///{path}") as s:
        s.host("echo", echo)
        await s.address("echo", "1").ask("A needle.")
        await assert_refused(tmp_path, names_of(path))

        (tmp_path / "sub/.gitignore").hardlink_to(path)
        (tmp_path / "team.yaml").symlink_to(path)
        (tmp_path / "notes").write_text("A needle.")
        calls = call("search_files", text="needle"), call("list_files")
        found = results((await ask(user_of(tmp_path, *calls))).turn)
        assert [each.content for each in found] == ["notes:1: A needle.", "notes"]
        with pytest.raises(RetinueError, match="belongs to a store"):
            Team.load(tmp_path / "team.yaml")
        with pytest.raises(RetinueError, match="belongs to a store"):
            ChatCompletions("small", base_url="https://localhost/v1", ca_bundle=path)
        assert is_locked(path)


async def test_a_store_that_is_closed_is_left_alone(path, tmp_path):
    async with Supervisor(store=f"sqlite:///{path}"):
        pass
    before = path.read_bytes()
    await assert_refused(tmp_path, names_of(path))
    assert path.read_bytes() == before


async def test_the_store_that_a_killed_process_left_is_left_alone(path, tmp_path):
    code = f"""
import os, trio, retinue
async def main():
    async with retinue.Supervisor(store="sqlite:///{path}") as s:
        await s.address("echo", "1").send("Hello.").accepted()
        os._exit(0)
trio.run(main)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    before = all_bytes(path)
    # By another hard link, these two are files with nothing of the conversations in them.
    await assert_refused(
        tmp_path, [each for each in names_of(path) if each not in ("hard0", "hard2")]
    )
    assert all_bytes(path) == before


async def test_a_search_leaves_the_programs_own_database_its_locks(path, tmp_path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (item)")
        await ask(user_of(tmp_path, call("search_files", text="orders")))
        assert is_locked(path)
    assert Instruct("Read it.", files=[path]).files[0].data == path.read_bytes()


# Deleted text leaves them


@pytest.fixture
def forgetful_sqlite(monkeypatch):
    """SQLite as most systems build it."""

    def connect(*arguments, real=sqlite3.connect, **options):
        (db := real(*arguments, **options)).execute("PRAGMA secure_delete = OFF")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect)


def marks_in(path):
    return {int(each) for each in re.findall(rb"<mark (\d+)>", all_bytes(path))}


@pytest.mark.usefixtures("forgetful_sqlite")
async def test_deleted_text_is_in_no_file_and_all_other_text_is_whole(path):
    """Rows of many sizes, deleted in no order, make SQLite move rows from page to page."""
    draw, url = random.Random(1), f"sqlite:///{path}"
    said = {
        n: [f"<mark {n}>" * draw.choice([1, 5, 20, 60, 600]) for _ in range(6)] for n in range(80)
    }
    async with Supervisor(store=url) as worker, Supervisor(store=url) as sender:
        worker.host("echo", echo)
        sends = [sender.address("echo", str(n)).send(said[n][i]) for i in range(6) for n in said]
        for each in sends:
            await each.result()
        assert marks_in(path) == set(said)
        for turn in range(8):
            async with trio.open_nursery() as nursery:
                for n in draw.sample(sorted(said), 8):
                    del said[n]
                    nursery.start_soon([worker, sender][turn % 2].address("echo", str(n)).delete)
            assert marks_in(path) == set(said)
            for n in said:  # which writes out any page that either connection has kept
                said[n].append("More.")
                sends.append(sender.address("echo", str(n)).send("More."))
            for each in sends:
                await each.result()
            assert marks_in(path) == set(said)
        for n, texts in said.items():
            assert [each.text for each in await sender.address("echo", str(n)).history()][
                ::2
            ] == texts
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


async def test_text_that_the_last_release_freed_is_erased_too(path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript((ROOT / "tests/durable/resuming/format_1/sqlite.sql").read_text())
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("INSERT INTO items VALUES ('h', 'payload', '', ?)", ["<mark 1>" * 50_000])
        db.commit()
        db.executescript("DELETE FROM items WHERE handle = 'h'")
    assert marks_in(path) == {1}
    async with Supervisor(store=f"sqlite:///{path}") as s:
        assert marks_in(path) == set()
        assert (await s.address("agent", "ana").history())[0].text == "Hello."


async def test_a_delete_waits_for_a_reader_and_holds_up_no_turn(path):
    async with Supervisor(store=f"sqlite:///{path}?patience=1") as s:
        s.host("echo", echo)
        await s.address("echo", "1").ask("<mark 1>")
        with closing(sqlite3.connect(path)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM journal").fetchall()
            with pytest.raises(RetinueError, match=r"text stays.*delete\(\) on any unused id"):
                await s.address("echo", "1").delete()
            async with trio.open_nursery() as nursery:
                nursery.start_soon(s.address("echo", "1").delete)
                await s.address("echo", "2").ask("<mark 2>")
                reader.rollback()
        assert marks_in(path) == {2}


async def test_a_store_that_closes_after_a_delete_leaves_another_its_locks(path):
    async with Supervisor(store=f"sqlite:///{path}"):
        async with Supervisor(store=f"sqlite:///{path}") as s:
            await s.address("echo", "1").delete()
        assert is_locked(path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
async def test_a_forked_worker_erases_with_a_position_in_the_file_of_its_own(path):
    """If the two shared one, either could move it just before the other writes its zeroes."""
    code = f"""
import os, trio, retinue
async def delete():
    async with retinue.Supervisor(store="sqlite:///{path}") as s:
        await s.address("echo", "1").delete()
used, seek = [], os.lseek
os.lseek = lambda descriptor, *where: used.append(descriptor) or seek(descriptor, *where)
trio.run(delete)
seek(ours := used[-1], 7, os.SEEK_SET)
if not os.fork():
    trio.run(delete)
    os._exit(0)
print(os.wait()[1], seek(ours, 0, os.SEEK_CUR))"""
    async with Supervisor(store=f"sqlite:///{path}"):  # which keeps the file in use
        assert elsewhere(code).split() == [b"0", b"7"]


async def test_a_delete_that_a_shutdown_cuts_short_says_so(path):
    async def delete(address):
        with raises_code("STORE_UNAVAILABLE", r"delete\(\) again"):
            await address.delete()

    with closing(sqlite3.connect(path)) as reader:
        async with trio.open_nursery() as nursery, Supervisor(store=f"sqlite:///{path}") as s:
            s.host("echo", echo)
            await (address := s.address("echo", "1")).ask("<mark 1>")
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM journal").fetchall()
            nursery.start_soon(delete, address)
            while await address.history():
                await trio.sleep(0.01)
        assert marks_in(path) == {1}
