"""Real uvicorn: in the test's own loop, or as a command with the processes that it starts."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import uvicorn

from tests.support.valkey import free_port

PROJECT = Path(__file__).parents[2]


@asynccontextmanager
async def on_this_loop(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving


class Uvicorn:
    """Serves `app` from `folder`. Each start has the same port."""

    def __init__(self, app, folder, **variables):
        self._app, self._folder, self._log = app, folder, folder / "uvicorn.log"
        self._env = os.environ | variables
        self._port = free_port()
        self._process = None
        self.url = f"http://127.0.0.1:{self._port}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process and self._process.returncode is None:
            self.kill()

    def start(self, *flags):
        command = [sys.executable, "-m", "uvicorn", self._app, "--app-dir", PROJECT, *flags]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, "--port", str(self._port), "--no-access-log"],
                cwd=self._folder,
                env=self._env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.wait_for("Uvicorn running on")
        self.wait_for("Application startup complete")

    def wait_for(self, words, times=1):
        give_up = time.monotonic() + 60
        while (log := self._log.read_text()).count(words) < times:
            assert self._process.poll() is None and time.monotonic() < give_up, log
            time.sleep(0.02)

    def stop(self, number=signal.SIGTERM):
        """It must end each lifespan in good order, and complain of nothing."""
        self._process.send_signal(number)
        self._process.wait(60)
        log = self._log.read_text()
        assert log.count("startup complete") == log.count("shutdown complete"), log
        for line in log.splitlines():
            assert line.startswith("INFO:") or line.endswith("Reloading..."), log

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
