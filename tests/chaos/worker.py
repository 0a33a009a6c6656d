"""What a worker process hosts. It ends with the test that started it."""

import multiprocessing
import os
import random
import signal
import threading
from functools import partial

import anyio

from retinue import Agent, DeadlockError, Supervisor, ToolContext, subagent, tool
from retinue.durable import runner
from retinue.testing import ScriptedModel, call
from tests.chaos import waiting
from tests.chaos.log import Log, until


def agent(script, **options):
    """`script` gets the turn's input and the tool results of each step so far."""

    async def reply(request):
        messages = request.messages
        start = max(n for n, message in enumerate(messages) if message.role == "user")
        turn = messages[start].parts[0].text
        log.note("request", turn)
        await dawdle()
        return script(turn, [m.parts for m in messages[start:] if m.role == "tool"])

    return Agent(ScriptedModel(reply, record=False), **options)


async def dawdle():
    await anyio.sleep(random.uniform(0, 0.04))


async def pay(turn: str, payee: str) -> str:
    log.note("paying", turn, payee)
    with log.working(turn):
        await dawdle()
        log.note("paid", turn, payee)
        await dawdle()
    return "paid"


@tool(idempotent=True)
async def look_up(turn: str, context: ToolContext) -> str:
    with log.working(turn):
        log.note("looked", turn, context.call_id)
        await dawdle()
    return "found"


def shop(s, kind, id):
    def sell(turn, steps):
        return [
            [
                call(pay, turn=turn, payee="a"),
                call(look_up, turn=turn),
                call(pay, turn=turn, payee="b"),
            ],
            [call("clerk", task=turn), call(pay, turn=turn, payee="c")],
            f"done {turn}",
        ][len(steps)]

    def assist(turn, steps):
        return steps[0][0].content if steps else call(pay, turn=turn, payee="clerk")

    clerk = agent(assist, name="clerk", tools=[pay])
    return agent(sell, tools=[pay, look_up, subagent(clerk, description="Pays.")])


def minefield(s, kind, id):
    """The input is a tool's name, which is called until it works. Bystanders share three deaths."""

    def is_early():
        return len(log.lines("died")) < 3

    async def explode() -> str:
        await until(lambda: not is_early() or len(log.in_flight(os.getpid())) == 2)
        await anyio.sleep(0.1)  # time for any turn that should not run now to show itself
        log.note("died", id)
        os.kill(os.getpid(), signal.SIGKILL)

    @tool(idempotent=True)
    async def stand_by() -> str:
        with log.working(id):
            await anyio.sleep(float("inf") if is_early() else 0.3)
        return "safe"

    def insist(turn, steps):
        return steps[-1][0].content if steps and not steps[-1][0].is_error else call(turn)

    again = tool(name="explode_again", idempotent=True)(explode)
    return agent(insist, tools=[explode, again, stand_by])


def caller(s, kind, id):
    """Its input is the kind to ask, once both callers are in their turns."""

    async def consult(other: str) -> str:
        log.note("calling", kind)
        await until(lambda: len(log.lines("calling")) == 2)
        try:
            return (await s.address(other, id).ask("hello")).unwrap()
        except DeadlockError as error:
            log.note("deadlock", kind, [list(error.cycle), str(error)])
            return "deadlock"

    def converse(turn, steps):
        if turn == "hello":
            return f"hello from {kind}"
        return steps[0][0].content if steps else call(consult, other=turn)

    return agent(converse, tools=[consult])


async def serve(url, kind):
    factory = {"shop": shop, "minefield": minefield, "left": caller, "right": caller}[kind]
    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with Supervisor(store=url) as s:
            s.host(kind, partial(factory, s, kind), max_running=10)  # so that workers share
            if kind == "shop":
                s.host("desk", partial(waiting.desk, log))
            log.note("ready")
            await anext(signals)


def end_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)


def main(url, log_path, kind, host_loop):
    global log
    log, runner._PARK_SECONDS = Log(log_path), 0.1
    threading.Thread(target=end_with_parent, daemon=True).start()
    anyio.run(serve, url, kind, backend=host_loop)
