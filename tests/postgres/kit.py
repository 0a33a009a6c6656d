"""What the tests of the PostgreSQL store share."""

import re
from contextlib import contextmanager

import psycopg
import pytest
import trio

from retinue import RetinueError, Supervisor

PASSWORD = "Zq7head-Xk9tail"


def plain(url):
    """The URL of a store's database."""
    return url.partition("?")[0]


def schema_of(url):
    return re.search(r"schema=(\w+)", url)[1]


def at_port(url, port):
    return re.sub(r":\d+/", f":{port}/", url, count=1)


def as_role(url, role, password=PASSWORD):
    return re.sub("//.*@", f"//{role}:{password}@", url)


@contextmanager
def connected(url):
    """An application's own connection, which finds the store's tables and functions."""
    with psycopg.connect(plain(url), autocommit=True) as db:
        db.execute("SELECT set_config('search_path', %s, false)", [schema_of(url)])
        yield db


def value(db, sql, *values):
    return db.execute(sql, values or None).fetchone()[0]


def send(db, text, key=None, id="1", kind="a"):
    return value(db, "SELECT send(%s, %s, %s, %s)", kind, id, text, key)


async def eventually(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.02)


async def refusal(url, code):
    """The message with which a supervisor fails to open. No part of `PASSWORD` is near it."""
    with pytest.raises(RetinueError) as raised:
        async with Supervisor(store=url):
            pass
    chain = [error := raised.value]
    for link in chain:
        further = link.__cause__, link.__context__, *getattr(link, "exceptions", ())
        chain += [each for each in further if each and each not in chain]
    shown = " ".join(f"{link!r} {link} {vars(link)}" for link in chain)
    assert error.code == code, error.message
    assert not re.search("Zq7|Xk9", shown)
    return error.message


async def said(address):
    return [message.text for message in await address.history() if message.role == "user"]
