"""The manual's blocks, and a shell to run them in."""

import os
import re
import signal
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

ROOT = Path(__file__).parents[2]
ANSWER = "It is a shop."
PATIENCE = 120


def text_of(page):
    return (ROOT / ("" if page == "README.md" else "docs") / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", text_of(page), re.MULTILINE | re.DOTALL)


def block(page, language, holding=""):
    [found] = [each for each in blocks(page, language) if holding in each]
    return found


@asynccontextmanager
async def started(script, **pipes):
    """Bash at work on `script`. All that it starts is killed at the end."""
    # Its output must come as it is printed, and the test's environment is already installed.
    script = f"export PYTHONUNBUFFERED=1; pip() {{ :; }}\n{script}"
    process = await trio.lowlevel.open_process(
        ["bash", "-euo", "pipefail", "-c", script], start_new_session=True, **pipes
    )
    try:
        with trio.fail_after(PATIENCE):
            yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with trio.CancelScope(shield=True):
            await process.wait()
            for pipe in filter(None, [process.stdin, process.stdout, process.stderr]):
                await pipe.aclose()


async def output_of(script, status=0):
    async with started(script, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        output = b"".join([chunk async for chunk in process.stdout]).decode()
        assert await process.wait() == status, output
    return output


async def first_line(pipe):
    received = b""
    while b"\n" not in received:
        chunk = await pipe.receive_some()
        assert chunk, f"It ended after {received}"
        received += chunk
    return received.decode().splitlines()[0]
