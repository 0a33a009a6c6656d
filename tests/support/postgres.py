"""A real PostgreSQL server on a loopback port. The fixtures are in `tests/conftest.py`."""

import itertools
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.needs import path_from
from tests.support.valkey import free_port, wait_until_logged


class Postgres:
    """`settings`, such as `max_connections=5`, override ours. Leaving deletes all its data."""

    def __init__(self, **settings):
        self._programs = Path(
            path_from("RETINUE_POSTGRES_BIN", "the folder of PostgreSQL's initdb")
        )
        self._password = secrets.token_hex(12)
        self._serials = itertools.count(1)
        self.port = free_port()
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",  # Commits still survive a crash of the server, if not of the machine.
            **settings,
        }

    def __enter__(self):
        with ExitStack() as stack:
            # This is not one of pytest's folders, which only their owner may enter.
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres")))
            self._as_owner = {"cwd": self._folder, **_unprivileged()}
            if "user" in self._as_owner:
                shutil.chown(self._folder, self._as_owner["user"])
            (self._folder / "password").write_text(self._password)
            (self._folder / "password").chmod(0o644)
            login = ["--username=postgres", "--pwfile=password", "--auth=scram-sha-256"]
            text = ["--encoding=UTF8", "--no-locale"]
            self._run("initdb", "--no-sync", *login, *text, "data", **self._as_owner)
            self.start()
            stack.callback(self.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def start(self):
        """Returns once the server takes connections. The port and the data stay the same."""
        log = self._folder / "server.log"
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [self._programs / "postgres", "-D", "data", *settings],
                stdout=output,
                stderr=output,
                **self._as_owner,
            )
        wait_until_logged(self, log, "ready to accept connections")

    def kill(self):
        """As a crash does. SIGKILL would leave its children and its shared memory behind."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, database="postgres"):
        return f"postgresql://postgres:{self._password}@127.0.0.1:{self.port}/{database}"

    @contextmanager
    def database(self):
        """The URL of a new, empty database."""
        name = f"test_{next(self._serials)}"
        self.query(self.url(), f"CREATE DATABASE {name}")
        try:
            yield self.url(name)
        finally:
            self.query(self.url(), f"DROP DATABASE {name} WITH (FORCE)")

    def store_url(self):
        """The URL of a new, empty store, to which `&option=value` can be added."""
        schema = f"test_{next(self._serials)}"
        return f"{self.url()}?schema={schema}&unsafe=1"

    def query(self, url, sql):
        """The rows that the server's own client prints, with `|` between columns."""
        return self._run("psql", "-XqAt", "-c", sql, url).splitlines()

    def _run(self, program, *arguments, **options):
        command = [self._programs / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")
        return done.stdout


def _unprivileged():
    """The server refuses to run as root. Then `nobody` runs it, and must be able to read it."""
    if os.name != "posix" or os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
