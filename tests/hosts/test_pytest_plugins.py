"""Users' own test suites. Each runs in a process of its own, away from this suite's trio mode."""

import os
import subprocess
import sys

import pytest

COMMON = '''
import asyncio, gc, threading
import pytest, trio
from retinue import AbortError, Agent, RetinueError, Supervisor
from retinue.testing import ScriptedModel, call, override

async def where(text: str) -> str:
    """Say which loop this runs on."""
    await asyncio.sleep(600 if text == "stall" else 0)
    assert text != "fail"
    return str(id(asyncio.get_running_loop()))

def reply(request):
    last = request.messages[-1]
    return last.results[0].content if last.results else call(where, text=last.text)

def new_agent(model=None):
    return Agent(model or ScriptedModel(reply), tools=[where])

async def check(agent):
    assert (await agent.ask("?")).unwrap() == str(id(asyncio.get_running_loop()))

def nothing_is_left():
    gc.collect()
    assert not trio.lowlevel.in_trio_run()
    trio.run(trio.sleep, 0)
'''

# Both plugins must pass these. FIXTURE and MARK stand for the plugin's own.
EITHER = """
@FIXTURE
async def s():
    async with Supervisor() as s:
        yield s

@FIXTURE
async def offline():
    with override(ScriptedModel(reply), raise_tool_errors=True):
        async with Supervisor() as s:
            yield s

@MARK
@pytest.mark.parametrize("again", range(2))
async def test_a_fixture(s, again):
    await check(s.spawn(new_agent()))

@MARK
async def test_a_block():
    async with Supervisor() as s:
        await check(s.spawn(new_agent()))

@MARK
async def test_an_override(offline):
    await check(agent := offline.spawn(new_agent("ollama:small")))
    with pytest.raises(AssertionError):
        await agent.ask("fail")

@MARK
@pytest.mark.xfail(raises=ZeroDivisionError, strict=True)
async def test_a_failure_in_mid_turn():
    async with Supervisor() as s:
        s.spawn(new_agent()).send("stall")
        await asyncio.sleep(0.01)
        1 / 0

@MARK
async def test_a_supervisor_that_is_never_closed():
    s = await Supervisor().__aenter__()
    s.spawn(new_agent()).send("stall")
    await asyncio.sleep(0.01)

def test_nothing_is_left():
    nothing_is_left()
"""

SESSION = """
import pytest_asyncio

@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def shared():
    async with Supervisor(store="sqlite:///agents.db") as s:
        s.host("echo", lambda id: new_agent())
        yield s

@pytest.mark.asyncio(loop_scope="session")
@pytest.mark.parametrize("number", [1, 2])
async def test_a_session(shared, number):
    await check(address := shared.address("echo", "1"))
    assert len(await address.history()) == 4 * number

@pytest.mark.asyncio
async def test_the_fixture_on_another_loop(shared):
    with pytest.raises(RetinueError, match="loop_scope"):
        await shared.address("echo", "2").ask("?")

@pytest.mark.asyncio
async def test_a_supervisor_of_its_own_on_another_loop():
    with pytest.raises(RetinueError, match="loop_scope"):
        async with Supervisor():
            pass

@pytest.mark.asyncio(loop_scope="session")
async def test_the_session_goes_on(shared):
    await check(shared.address("echo", "3"))
    async with Supervisor() as s:
        await check(s.spawn(new_agent()))
"""

BACKENDS = """
@pytest.fixture(params=[False, True])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}
"""


def passes(folder, plugin, *files):
    """Run the files in order, with warnings as errors, and return the last line."""
    (folder / "pytest.ini").write_text("[pytest]\nasyncio_default_fixture_loop_scope = function\n")
    for number, text in enumerate(files):
        (folder / f"test_{number}.py").write_text(COMMON + text)
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    plugins = ["-p", "pytest_asyncio.plugin", "-p", plugin]
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", *plugins]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.splitlines()[-1]


def test_pytest_asyncio(tmp_path):
    tests = EITHER.replace("FIXTURE", "pytest_asyncio.fixture").replace(
        "MARK", "pytest.mark.asyncio"
    )
    summary = passes(tmp_path, "pytest_asyncio.plugin", "import pytest_asyncio" + tests, SESSION)
    assert summary.startswith("11 passed, 1 xfailed")


def test_anyio(tmp_path):
    pytest.importorskip("uvloop")
    tests = EITHER.replace("FIXTURE", "pytest.fixture").replace("MARK", "pytest.mark.anyio")
    summary = passes(tmp_path, "anyio.pytest_plugin", BACKENDS + tests)
    assert summary.startswith("11 passed, 2 xfailed")
