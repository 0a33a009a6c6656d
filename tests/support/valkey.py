"""A real Valkey or Redis server on a loopback port."""

import socket
import subprocess
import time
from pathlib import Path

from tests.support.needs import path_from


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_logged(server, log, words):
    give_up = time.monotonic() + 60
    while words not in log.read_text():
        if server.process.poll() is not None or time.monotonic() > give_up:
            server.kill()
            raise RuntimeError(f"The server did not start:\n{log.read_text()}")
        time.sleep(0.005)


class Valkey:
    """Keeps its data in `folder`. `arguments`, such as `"--maxmemory", "2mb"`, override ours."""

    def __init__(self, folder, *arguments):
        self._program = path_from("RETINUE_VALKEY_SERVER", "a Valkey or Redis server")
        self._folder = Path(folder)
        self._arguments = [str(argument) for argument in arguments]
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Returns once the server has loaded its data. The port and the data stay the same."""
        self._folder.mkdir(parents=True, exist_ok=True)
        log = self._folder / "server.log"
        address = ["--bind", "127.0.0.1", "--port", str(self.port)]
        storage = ["--dir", ".", "--save", "", "--appendonly", "yes", "--appendfsync", "always"]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [self._program, *address, *storage, *self._arguments],
                cwd=self._folder,
                stdout=output,
                stderr=output,
            )
        wait_until_logged(self, log, "Ready to accept connections")

    def kill(self):
        """As `kill -9` does."""
        self.process.kill()
        self.process.wait()

    def command(self, *words):
        """What the server's own client prints for one command."""
        client = Path(self._program).with_name(Path(self._program).name.replace("server", "cli"))
        arguments = [client, "-h", "127.0.0.1", "-p", str(self.port), *map(str, words)]
        return subprocess.check_output(arguments, text=True, timeout=20).strip()
