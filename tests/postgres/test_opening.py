"""URLs, roles and settings, and what is said when one of them is wrong."""

import os
import shutil
import socket
import subprocess
from tempfile import TemporaryDirectory
from urllib.parse import quote, urlsplit

import pytest
import trio
from psycopg import pq

from retinue import RetinueError, Supervisor
from retinue.stores.ops import Read
from tests.durable.kit import parrot
from tests.postgres.kit import (
    PASSWORD,
    as_role,
    at_port,
    eventually,
    refusal,
    schema_of,
    value,
)
from tests.stores.processes import error_of, post, running
from tests.support.needs import missing
from tests.support.postgres import Postgres


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


async def works(url):
    async with Supervisor(store=url) as s:
        s.host("a", parrot)
        assert (await s.address("a", "é").ask("Привет")).unwrap() == "Привет"


@pytest.mark.parametrize(
    ("url", "words"),
    [
        *((f"postgresql://u:Zq7{c}Xk9@HOST/db", "%40 %2F") for c in ["@", "/", "?", "#"]),
        *((f"postgresql://u:Zq7{c}Xk9@HOST/db", "%25") for c in ["%", "%00", "\0", "\ud800"]),
        ("postgresql://u:PORT/Zq7?Xk9=@HOST/db", "must look like"),
        ("postgresql://u:Zq7Xk9/db", "must look like"),
        ("postgresql://u:Zq7Xk9@[::1/db", "must look like"),
        ("postgresql://HOST?password=Zq7@Xk9", "must look like"),
        ("postgresql://HOST/db?password=Zq7&Xk9=1", "%26"),
        ("postgresql+asyncpg://u:Zq7Xk9@HOST/db", "Leave out '+asyncpg'"),
        ("host=127.0.0.1 password=Zq7Xk9", "must be a URL"),
        ("postgresql://u:Zq7Xk9@HOST/db?pool_size=5", "not 'pool_size'"),
        ("postgresql://u:Zq7Xk9@HOST/db?sslmode=on", "invalid sslmode value"),
        ("postgresql://u:Zq7Xk9@HOST/db?connect_timeout=soon", "connect_timeout"),
        ("postgresql://u:Zq7Xk9@HOST/db?service=absent", "service"),
        ("postgresql://u:Zq7Xk9@HOST/db?unsafe=yes", "0 or 1"),
        *(
            (f"postgresql://u:Zq7Xk9@HOST/db?schema={name}", "schema cannot be")
            for name in ["", "pg_mine", "é" * 32, "$user", "a%00"]
        ),
    ],
    ids=lambda text: ascii(text[-30:]),
)
async def test_a_wrong_url_is_refused_without_its_password(url, words, closed_port, monkeypatch):
    monkeypatch.setenv("PGHOSTADDR", "127.0.0.1")
    monkeypatch.setenv("PGPORT", str(closed_port))
    url = url.replace("HOST", "127.0.0.1:PORT").replace("PORT", str(closed_port))
    assert words in await refusal(url, "INVALID_OPTIONS")


async def test_a_refusal_names_its_cause(url, db, role, closed_port, caplog):
    caplog.set_level("DEBUG")
    own = as_role(url, role)
    assert "password" in await refusal(as_role(url, "postgres"), "STORE_DENIED")
    assert "no password" in await refusal(as_role(url, role, ""), "STORE_DENIED")
    assert "Check the host" in await refusal(at_port(own, closed_port), "STORE_UNAVAILABLE")
    assert "Create it" in await refusal(own.replace("/postgres?", "/absent?"), "INVALID_OPTIONS")
    assert "sslmode" in await refusal(f"{own}&sslmode=require", "STORE_UNAVAILABLE")
    assert "CREATE SCHEMA" in await refusal(own, "STORE_DENIED")
    await works(url)
    assert "must own its schema" in await refusal(own, "STORE_DENIED")
    db.execute("CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0")
    assert "LATIN1" in await refusal(own.replace("/postgres?", "/latin?"), "INVALID_OPTIONS")
    assert PASSWORD not in caplog.text + repr(Supervisor(store=own))


async def test_an_old_libpq_or_server_is_refused(url, monkeypatch, nursery):
    async def greet(stream):
        await stream.receive_some()
        said = b"S\0\0\0\x18server_version\x0013.9\0S\0\0\0\x17in_hot_standby\0off\0"
        await stream.send_all(b"R\0\0\0\x08\0\0\0\0%bZ\0\0\0\x05I" % said)
        await stream.receive_some()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, greet, listeners)
    old = at_port(url, listeners[0].socket.getsockname()[1])
    old += "&sslmode=disable&gssencmode=disable"
    monkeypatch.setattr(pq, "version", lambda: 130_009)
    assert "libpq 14 or newer" in await refusal(old, "INVALID_OPTIONS")
    monkeypatch.undo()
    assert "PostgreSQL 13. Use 14" in await refusal(old, "INVALID_OPTIONS")


async def test_urls_and_variables_are_libpqs(postgres, url, db, closed_port, monkeypatch, tmp_path):
    password, ours, port = urlsplit(url).password, url.partition("?")[2], postgres.port
    (services := tmp_path / "services").write_text(
        f"[shop]\nhost=127.0.0.1\nport={port}\nuser=postgres\npassword={password}\n"
        "application_name=served\n"
    )
    monkeypatch.setenv("PGSERVICEFILE", str(services))

    async def opens(url, name):
        async with running(url):
            sql = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
            assert value(db, sql, name) >= 2

    await opens(f"postgres://127.0.0.1:{port}?user=postgres&password={password}&{ours}", "retinue")
    await opens(f"{url}&application_name=a+b%25%20c%26", "a+b% c&")
    await opens(at_port(url, f"{closed_port},127.0.0.1:{port}"), "retinue")
    await works(f"{url}&client_encoding=LATIN1&options=-c%20search_path%3Dnowhere")
    monkeypatch.setenv("PGPORT", str(closed_port))  # A service goes before the variables.
    await opens(f"postgresql://?service=shop&{ours}", "served")
    variables = {"HOST": "127.0.0.1", "PORT": port, "USER": "postgres", "PASSWORD": password}
    for name, given in (variables | {"APPNAME": "from variables"}).items():
        monkeypatch.setenv(f"PG{name}", str(given))
    await opens(f"postgresql://?{ours}", "from variables")
    assert "`fsync`" in await refusal("postgresql://", "STORE_UNSAFE")


async def test_a_silent_host_is_passed_over(postgres, url):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{at_port(url, silent.getsockname()[1])}&connect_timeout=2"
        url = url.replace("/postgres?", f",127.0.0.1:{postgres.port}/postgres?")
        async with running(url):
            pass


async def test_a_role_needs_only_its_schema_and_its_defaults_do_not_count(url, db, role, caplog):
    db.execute(f"CREATE SCHEMA {schema_of(url)} AUTHORIZATION {role}")
    defaults = {
        "default_transaction_isolation": "serializable",
        "default_transaction_read_only": "on",
        "statement_timeout": "500",
        "idle_session_timeout": "500",
        "search_path": "nowhere",
        "bytea_output": "escape",
        "extra_float_digits": "-15",
        "standard_conforming_strings": "off",
        "client_encoding": "LATIN1",
    }
    if db.info.server_version >= 170_000:
        defaults["transaction_timeout"] = "500"
    for name, given in defaults.items():
        db.execute(f"ALTER ROLE {role} SET {name} = '{given}'")
    async with Supervisor(store=as_role(url, role)) as s:
        s.host("a", parrot)
        assert (await s.address("a", "1").ask("é\\")).unwrap() == "é\\"
        await trio.sleep(0.7)
        with db.transaction():
            db.execute("SELECT FROM agents FOR UPDATE")
            handle = s.address("a", "1").send("after a wait")
            await trio.sleep(0.7)
        assert (await handle.result()).ok
    assert not caplog.records


@pytest.mark.parametrize("name", ['Odd "name"? ] IN [\';', "é" * 31], ids=["odd", "long"])
async def test_a_schema_may_have_any_name(url, db, name):
    async with Supervisor(store=f"{url}&schema={quote(name)}") as s:
        s.host("a", parrot)
        id = value(db, """SELECT "{}".send('a', '1', 'hi')""".format(name.replace('"', '""')))
        assert (await (await s.handle(id)).result()).unwrap() == "hi"


async def test_a_schema_with_other_tables_is_left_alone(url, db):
    db.execute(f"CREATE SCHEMA {schema_of(url)}; CREATE TABLE orders ()")
    assert "?schema=" in await refusal(url, "STORE_CORRUPT")
    assert value(db, "SELECT to_regclass('agents')") is None


async def test_eight_processes_make_the_schema_at_once(url, db):
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(works, url)
    assert value(db, "SELECT count(*) FROM turns") == 8


@pytest.mark.parametrize("change", ["SELECT", "ALTER TABLE agents DROP COLUMN link"])
async def test_a_newer_format_is_refused_and_nothing_changes(url, db, change):
    async with running(url) as process:
        db.execute(f"UPDATE retinue_format SET format = 3; {change}")
        await error_of(process.do(post("h")), "STORE_FORMAT")
    assert "has format 3" in await refusal(url, "STORE_FORMAT")
    assert value(db, "SELECT count(*) FROM handles") == 0


async def test_once_open_only_damage_is_lasting(url, db, role):
    db.execute(f"CREATE SCHEMA {schema_of(url)} AUTHORIZATION {role}")
    async with running(as_role(url, role)) as process:
        db.execute("ALTER TABLE items ADD CONSTRAINT picky CHECK (data IS NULL)")
        with pytest.raises(RetinueError, match="picky") as raised:
            await process.do(post("h"))
        assert raised.value.__context__ is raised.value.__cause__ is None
        assert "Failing row" not in raised.value.message
        for change, undo, words in [
            (
                f"ALTER ROLE {role} PASSWORD 'new'",
                f"ALTER ROLE {role} PASSWORD '{PASSWORD}'",
                "password",
            ),
            (
                f"REVOKE ALL ON SCHEMA {schema_of(url)} FROM {role}",
                f"GRANT ALL ON SCHEMA {schema_of(url)} TO {role}",
                "permission",
            ),
        ]:
            db.execute(change)
            assert words in await error_of(process.do(Read("h")), "STORE_UNAVAILABLE")
            db.execute(undo)
        assert await process.do(Read("h")) is None
        db.execute("DROP TABLE handles")
        await error_of(process.do(Read("h")), "STORE_CORRUPT")


# These need a server of their own.


@pytest.fixture(scope="module")
def own():
    with TemporaryDirectory() as sockets:
        os.chmod(sockets, 0o777)
        with Postgres(fsync=None, unix_socket_directories=sockets) as server:
            server.sockets = sockets
            yield server


def configure(server, **settings):
    url = server.url()
    for name, given in settings.items():
        server.query(url, f"ALTER SYSTEM SET {name} = '{given}'")
    server.query(url, "SELECT pg_reload_conf()")
    return eventually(lambda: server.query(url, f"SHOW {name}") == [str(given)])


@pytest.mark.parametrize("setting", ["fsync", "full_page_writes", "synchronous_commit"])
async def test_an_unsafe_setting_is_refused_whenever_it_is_made(own, setting):
    url = f"{own.url()}?patience=1"
    async with running(url) as process:
        await configure(own, **{setting: "off"})
        assert setting in await refusal(url, "STORE_UNSAFE")
        assert setting in await error_of(process.do(post(setting)), "STORE_UNAVAILABLE")
        await configure(own, **{setting: "on"})
        assert await process.do(Read(setting)) is None


async def test_a_session_may_be_unsafe_and_a_storage_service_safe(url, db, role):
    hosted = f"{url}&unsafe=0&options=-c%20neon.timeline_id%3D1"  # The server has fsync off.
    db.execute(f"ALTER ROLE {role} SET synchronous_commit = off")
    assert "synchronous_commit" in await refusal(as_role(hosted, role), "STORE_UNSAFE")
    assert "synchronous_commit" in await refusal(
        f"{hosted}%20-c%20synchronous_commit%3D0", "STORE_UNSAFE"
    )
    assert value(db, "SELECT to_regclass('agents')") is None
    await works(hosted)


async def test_a_unix_socket(own):
    await works(own.url().replace("127.0.0.1", quote(own.sockets, safe="")))


async def test_tls_checks_the_certificate_and_the_name(own, tmp_path):
    if not shutil.which("openssl"):
        missing("needs openssl")
    for name in ("ours", "other"):
        make = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem"
        subprocess.run([*make.split(), "-subj", "/CN=db.test"], cwd=tmp_path, check=True)
    cert, key = (own.keep(name, (tmp_path / name).read_text()) for name in ("ours.pem", "ours.key"))
    await configure(own, ssl_cert_file=cert, ssl_key_file=key, ssl="on")
    url = f"{own.url()}?sslmode=verify-full&hostaddr=127.0.0.1&sslrootcert={tmp_path}"
    async with Supervisor(store=f"{url}/ours.pem&host=db.test") as s:
        s.host("a", parrot)
        assert (await s.address("a", "tls").ask(text := "x" * 300_000)).unwrap() == text
    assert "does not match" in await refusal(f"{url}/ours.pem", "STORE_UNAVAILABLE")
    assert "verify failed" in await refusal(f"{url}/other.pem&host=db.test", "STORE_UNAVAILABLE")
