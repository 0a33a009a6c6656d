"""A real IPython kernel, driven as a notebook drives it."""

import os
import sys
import time

import pytest
from jupyter_client.manager import KernelManager

from tests.support.needs import posix_only
from tests.tools.mcp.kit import HERE, running

pytestmark = posix_only("signals")

SETUP = '''
import asyncio, pathlib, time
from retinue import MCP, Agent, Supervisor, generate
from retinue.testing import ScriptedModel, call

async def work(text: str) -> str:
    """Wait for the file with this name."""
    pathlib.Path("started").touch()
    try:
        while not pathlib.Path(text).exists():
            await asyncio.sleep(0.01)
        return f"Saw {text}."
    finally:
        await asyncio.sleep(0.02)
        pathlib.Path("started").unlink()

def reply(request):
    last = request.messages[-1]
    return last.results[0].content if last.results else call(work, text=last.text)

def worker(id=None):
    return Agent(ScriptedModel(reply), tools=[work])
'''
OPEN = "s = await Supervisor().__aenter__(); agent = s.spawn(worker())"
CLOSE = "await s.__aexit__(None, None, None)"
ASK = "print((await agent.ask('.')).unwrap())"


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "kernel.log"
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"))
        self.manager.kernel_spec.argv[0] = sys.executable
        with self.log.open("w") as log:
            env = os.environ | {"IPYTHONDIR": str(folder / "ipython")}
            env.pop("PYTEST_CURRENT_TEST")  # With this, the kernel acts otherwise.
            self.manager.start_kernel(cwd=str(folder), env=env, stdout=log, stderr=log)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code):
        self.start(code)
        return self.output()

    def start(self, code):
        self._cell = self.client.execute(code, stop_on_error=False)

    def output(self):
        """What the cell printed, and the name of its error."""
        printed = ""
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            content = message["content"]
            printed += content.get("text", "") + content.get("ename", "")
            is_ours = message["parent_header"].get("msg_id") == self._cell
            if is_ours and content.get("execution_state") == "idle":
                return printed.strip()

    def wait_until(self, condition):
        give_up = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < give_up
            time.sleep(0.01)

    def is_working(self):
        return (self.folder / "started").exists()

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    notebook = Notebook(tmp_path_factory.mktemp("notebook"))
    try:
        assert notebook.run(SETUP) == ""
        yield notebook
    finally:
        notebook.close()


@pytest.fixture
def notebook(kernel):
    """Each test opens a supervisor in one cell and closes it in another, in the same kernel."""
    assert kernel.run(OPEN) == ""
    yield kernel
    assert kernel.run(ASK) == "Saw .."
    assert kernel.run(CLOSE) == ""
    assert kernel.run("agent.send('.')") == "NotRunningError"
    assert "Traceback" not in kernel.log.read_text()


def test_later_cells_use_the_supervisor_even_after_an_error(notebook):
    assert notebook.run(ASK) == "Saw .."
    assert notebook.run("await asyncio.sleep(0); 1 / 0") == "ZeroDivisionError"
    assert notebook.run("print(len(agent.messages))") == "4"
    assert notebook.run("print((await generate(ScriptedModel(['Hi']), '?')).unwrap())") == "Hi"
    assert notebook.run(f"async with Supervisor() as t:\n  t.spawn(worker()).send('.')\n{ASK}") == (
        "Saw .."
    )


def test_a_turn_goes_on_between_cells(notebook):
    assert notebook.run("handle = agent.send('later')") == ""
    notebook.wait_until(notebook.is_working)
    (notebook.folder / "later").touch()
    notebook.wait_until(lambda: not notebook.is_working())
    assert notebook.run("print((await handle.result()).unwrap())") == "Saw later."


def test_an_interrupt_aborts_the_turn_that_a_cell_asks_for(notebook):
    notebook.start("await agent.ask('never')")
    notebook.wait_until(notebook.is_working)
    notebook.manager.interrupt_kernel()
    assert notebook.output() == "CancelledError"
    assert not notebook.is_working()
    assert "aborted" in notebook.run("print(agent.messages[-1].results[0].content)")


@pytest.mark.parametrize("cell", ["await handle.result()", "time.sleep(60)"])
def test_an_interrupt_spares_a_turn_that_was_only_sent(notebook, cell):
    began, wanted = notebook.folder / "began", notebook.folder / "wanted"
    assert notebook.run("handle = agent.send('wanted')") == ""
    notebook.wait_until(notebook.is_working)
    notebook.manager.interrupt_kernel()  # No cell is running.
    notebook.start(f"pathlib.Path('began').touch(); {cell}")
    notebook.wait_until(began.exists)
    notebook.manager.interrupt_kernel()
    assert notebook.output() in ("CancelledError", "KeyboardInterrupt")
    wanted.touch()
    assert notebook.run("print((await handle.result()).unwrap())") == "Saw wanted."
    began.unlink(), wanted.unlink()


def test_a_kernel_shuts_down_with_a_supervisor_open(kernel):
    """This ends the kernel that the tests above share."""
    server = f"MCP(command={[sys.executable, str(HERE / 'stub.py')]})"
    cells = [
        "s = await Supervisor(store='sqlite:///agents.db').__aenter__()",
        f"user = s.spawn(Agent(ScriptedModel([call('pid'), 'Done.']), tools=[{server}]))",
        "s.host('work', worker); handle = s.address('work', '1').send('never')",
    ]
    assert [kernel.run(cell) for cell in cells] == [""] * 3
    pid = int(kernel.run("await user.ask('?'); print(user.messages[2].results[0].content)"))
    kernel.wait_until(kernel.is_working)
    kernel.client.shutdown()
    assert kernel.manager.provisioner.process.wait(60) == 0
    kernel.wait_until(lambda: not running(pid))
    assert "Traceback" not in kernel.log.read_text()
