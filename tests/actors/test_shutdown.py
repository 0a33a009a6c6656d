import signal
import subprocess
import sys

import pytest
import trio

from retinue import Supervisor
from tests.actors.puppets import Puppet, nap, states

virtual = pytest.mark.usefixtures("watchdog")


@virtual
async def test_leaving_waits_for_work_that_work_sends_and_stops_the_last_child_first(
    autojump_clock,
):
    log, handles = [], []

    async def pass_on():
        handles.append(c.send(nap(1)))

    async with Supervisor() as s:
        a = s.spawn(Puppet("a", log))
        s.group("team").spawn(Puppet("b", log, leave=lambda: a.ask(nap(1))))
        c = s.spawn(Puppet("c", log))
        a.send(nap(1, pass_on))
    assert (states(handles), log[3:], trio.current_time()) == (["done"], ["-c", "-b", "-a"], 3)


@virtual
async def test_an_actor_spawned_at_the_last_moment_still_cleans_up(autojump_clock):
    for _ in range(30):  # trio shuffles the tasks that are ready
        async with Supervisor() as s:
            actor = s.spawn(Puppet("a", leave=nap(1)))
        assert actor.log == ["+a", "-a"]


@virtual
async def test_drain_timeout_aborts_what_is_left(autojump_clock):
    async with Supervisor(drain_timeout=3) as s:
        actor = s.spawn(Puppet())
        handles = [actor.send(nap(2)) for _ in range(4)]
    assert (states(handles), trio.current_time()) == (["done"] + ["aborted"] * 3, 3)


@virtual
@pytest.mark.parametrize("how", ["raise", "cancel", "cancel the drain", "exit in an actor"])
async def test_leaving_abruptly_aborts_every_handle_and_then_cleans_up(autojump_clock, how):
    error, caught, seen = SystemExit() if "exit" in how else ValueError(), None, []

    async def look():
        seen.extend(states(handles))

    try:
        with trio.move_on_after(2) as scope:
            async with Supervisor() as s:
                actor, last = s.spawn(Puppet()), s.spawn(Puppet(leave=nap(1, look)))
                handles = [actor.send(nap(9)) for _ in range(4)]
                await trio.sleep(1)
                if how == "raise":
                    raise error
                if how == "exit in an actor":
                    s.spawn(Puppet()).send(error)
                if how != "cancel the drain":
                    await last.ask(nap(9))
    except (ValueError, SystemExit) as raised:
        caught = raised
    assert scope.cancelled_caught if "cancel" in how else caught is error
    assert seen == ["aborted"] * 4


@virtual
async def test_leaving_abruptly_gives_lifespans_five_seconds(autojump_clock):
    with pytest.raises(ValueError):
        async with Supervisor() as s:
            s.spawn(Puppet(leave=trio.sleep_forever))
            raise ValueError
    assert trio.current_time() == 5


INTERRUPTED = """
import contextlib, time, trio, retinue

class Worker(retinue.Actor):
    @contextlib.asynccontextmanager
    async def lifespan(self):
        try:
            yield
        finally:
            await trio.sleep(0)
            print("left")

    async def receive(self, message):
        print("ready", flush=True)
        {work}

async def main():
    try:
        async with retinue.Supervisor() as s:
            worker = s.spawn(Worker())
            handles = [worker.send(n) for n in range(2)]
            {body}
    except KeyboardInterrupt:
        print(*[handle.state for handle in handles])

trio.run(main)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT to one process")
# Short sleeps, since Python puts off a signal that comes just before a sleep until its end.
@pytest.mark.parametrize("work", ["await trio.sleep(99)", "while True: time.sleep(0.01)"])
@pytest.mark.parametrize("body", ["await trio.sleep(99)", "pass"])
def test_ctrl_c_aborts_every_handle_and_comes_out_as_itself(work, body):
    command = [sys.executable, "-c", INTERRUPTED.format(work=work, body=body)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20)[0] == "left\naborted aborted\n"
        finally:
            process.kill()
