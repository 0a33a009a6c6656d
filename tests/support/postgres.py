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

from tests.support.needs import missing, path_from
from tests.support.valkey import free_port, wait_until_logged


class Postgres:
    """`settings`, such as `max_connections=5`, override ours, and `None` drops one.

    Leaving deletes all its data. With `primary`, it is a replica of that server.
    """

    def __init__(self, primary=None, **settings):
        self._primary = primary
        self._programs = Path(
            path_from("RETINUE_POSTGRES_BIN", "the folder of PostgreSQL's initdb")
        )
        self._password = primary._password if primary else secrets.token_hex(12)
        self._serials = itertools.count(1)
        self.port = free_port()
        self._settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "fsync": "off",  # Commits still survive a crash of the server, if not of the machine.
            **settings,
        }
        self._settings = {name: to for name, to in self._settings.items() if to is not None}

    def __enter__(self):
        with ExitStack() as stack:
            # This is not one of pytest's folders, which only their owner may enter.
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres")))
            self._as_owner = {"cwd": self._folder, **_unprivileged()}
            if "user" in self._as_owner:
                shutil.chown(self._folder, self._as_owner["user"])
            self._make_data()
            self.start()
            stack.callback(self.kill)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _make_data(self):
        if self._primary:
            copy = ["--no-sync", "--checkpoint=fast", "--write-recovery-conf", "--pgdata=data"]
            self.run("pg_basebackup", *copy, "--dbname", self._primary.url(), **self._as_owner)
            return
        login = ["--username=postgres", "--auth=scram-sha-256"]
        login += ["--pwfile", self.keep("password", self._password)]
        text = ["--encoding=UTF8", "--no-locale"]
        self.run("initdb", "--no-sync", *login, *text, "data", **self._as_owner)

    def keep(self, name, text):
        """The path of a new file that only the server's user can read."""
        (path := self._folder / name).write_text(text)
        path.chmod(0o600)
        if "user" in self._as_owner:
            shutil.chown(path, self._as_owner["user"])
        return path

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
        wait_until_logged(self, log, "database system is ready to accept")

    def kill(self):
        """As a crash does. SIGKILL would leave its children and its shared memory behind."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def stop(self):
        """As an administrator does."""
        self.process.send_signal(signal.SIGINT)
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
        return self.run("psql", "-XqAt", "-c", sql, url).splitlines()

    def run(self, program, *arguments, **options):
        command = [self._programs / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr}")
        return done.stdout


class PgBouncer:
    """A pooler in transaction mode, with `size` connections to `server`."""

    def __init__(self, server, size):
        self._program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not self._program:
            missing("needs pgbouncer")
        self.port = free_port()
        users = server.keep("users.txt", f'"postgres" "{server._password}"')
        self._file = server.keep(
            "pgbouncer.ini",
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {users}\n"
            f"pool_mode = transaction\ndefault_pool_size = {size}\n",
        )

    def __enter__(self):
        with (log := self._file.with_suffix(".log")).open("w") as output:
            self.process = subprocess.Popen(
                [self._program, self._file], stdout=output, stderr=output, **_unprivileged()
            )
        wait_until_logged(self, log, "process up")
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()


def _unprivileged():
    """The server refuses to run as root. Then `nobody` runs it, and must be able to read it."""
    if os.name != "posix" or os.geteuid() != 0:
        return {}
    import pwd

    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
