"""The turn of `workload.py` in each library, which stores every step before the next begins.

The peers do the least that they can: their messages are plain lists, and their model is a function.
Each is imported only in the process that measures it.
"""

import operator
from collections.abc import Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, NamedTuple, TypedDict

from retinue import Supervisor, Workflow
from tests.benchmarks.durability.workload import KIND, host, look_up

CONNECTIONS = 20
STEPS = 100
ORDER, ANSWER = "7", "Order 7 has shipped."
QUESTION = ["user", ORDER]


class Calls(NamedTuple):
    """What the workloads ask of an open contender. Each takes a conversation's id."""

    turn: Callable
    steps: Callable


class Contender(NamedTuple):
    title: str
    open: Callable
    loop: str = "asyncio"
    is_peer: bool = False
    is_on_sqlite: bool = False


async def next_message(history):
    role, text = history[-1]
    return ["answer" if role == "result" else "call", text]


async def result_of(call):
    return ["result", await look_up(int(call[1]))]


async def add_one(n: int) -> int:
    return n + 1


@asynccontextmanager
async def retinue(url):
    async def count(flow, n: int) -> int:
        for step in range(STEPS):
            n = await flow.run(f"add {step}", add_one, n)
        return n

    async def steps(id):
        assert (await s.address("count", id).ask(0)).unwrap() == STEPS

    async def turn(id):
        assert (await s.address(KIND, id).ask(ORDER)).unwrap() == ANSWER

    async with Supervisor(store=url) as s:
        host(s)
        s.host("count", lambda id: Workflow(count))
        yield Calls(turn, steps)


@asynccontextmanager
async def dbos(url):
    """A turn is a workflow. The history is its input, and is never read from the database."""
    from dbos import DBOS

    quiet = {"enable_otlp": False, "log_level": "ERROR"}
    database = {"system_database_url": url, "sys_db_pool_size": CONNECTIONS}
    DBOS(config={"name": "bench", **quiet, **database})
    request, run_tool, histories = DBOS.step()(next_message), DBOS.step()(result_of), {}

    @DBOS.workflow()
    async def respond(history):
        history = [*history, await request(history)]
        while history[-1][0] == "call":
            history.append(await run_tool(history[-1]))
            history.append(await request(history))
        return history

    async def turn(id):
        histories[id] = await respond([*histories.get(id, ()), QUESTION])
        assert histories[id][-1] == ["answer", ANSWER]

    add = DBOS.step()(add_one)

    @DBOS.workflow()
    async def count(n):
        for _ in range(STEPS):
            n = await add(n)
        return n

    async def steps(id):
        assert await count(0) == STEPS

    DBOS.launch()
    try:
        yield Calls(turn, steps)
    finally:
        DBOS.destroy()


@asynccontextmanager
async def full_pool(url, **options):
    from psycopg_pool import AsyncConnectionPool

    options = {"autocommit": True, **options}
    async with AsyncConnectionPool(url, min_size=CONNECTIONS, kwargs=options, open=False) as pool:
        await pool.wait()
        yield pool


class Conversation(TypedDict):
    history: Annotated[list, operator.add]


class Count(TypedDict):
    n: int


@asynccontextmanager
async def langgraph(url):
    """The graph has two plain nodes, with no chat model and no `ToolNode`."""
    from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
    from langgraph.graph import END, StateGraph
    from psycopg.rows import dict_row

    async def request(state):
        return {"history": [await next_message(state["history"])]}

    async def run_tool(state):
        return {"history": [await result_of(state["history"][-1])]}

    async def route(state):
        return "run_tool" if state["history"][-1][0] == "call" else END

    async def turn(id):
        thread = {"configurable": {"thread_id": id}}
        state = await graph.ainvoke({"history": [QUESTION]}, thread, durability="sync")
        assert state["history"][-1] == ["answer", ANSWER]

    async def add(state):
        return {"n": await add_one(state["n"])}

    async def go_on(state):
        return "add" if state["n"] < STEPS else END

    async def steps(id):
        thread = {"configurable": {"thread_id": id}, "recursion_limit": 2 * STEPS}
        assert (await counter.ainvoke({"n": 0}, thread, durability="sync"))["n"] == STEPS

    loop = StateGraph(Count).add_node(add).set_entry_point("add")
    loop.add_conditional_edges("add", go_on)
    plan = StateGraph(Conversation).add_node(request).add_node(run_tool).set_entry_point("request")
    plan.add_conditional_edges("request", route).add_edge("run_tool", "request")
    async with full_pool(url, prepare_threshold=0, row_factory=dict_row) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        graph, counter = plan.compile(checkpointer=saver), loop.compile(checkpointer=saver)
        yield Calls(turn, steps)


@asynccontextmanager
async def bare_commits(url):
    """A turn is an insert of 200 bytes for its start, each step and its end. So is a workflow."""

    async def commit(steps, id):
        async with pool.connection() as db:
            for _ in range(steps + 2):
                await db.execute("INSERT INTO steps VALUES (DEFAULT, %s, %s)", (id, bytes(200)))

    async with full_pool(url) as pool:
        async with pool.connection() as db:
            await db.execute("CREATE TABLE steps (id bigserial PRIMARY KEY, turn text, data bytea)")
        yield Calls(partial(commit, 3), partial(commit, STEPS))


CONTENDERS = {
    "trio": Contender("Retinue, trio", retinue, "trio"),
    "asyncio": Contender("Retinue, asyncio", retinue),
    "dbos": Contender("DBOS", dbos, is_peer=True),
    "langgraph": Contender("LangGraph", langgraph, is_peer=True),
    "bare": Contender("Bare commits", bare_commits),
    "sqlite": Contender("Retinue on SQLite, trio", retinue, "trio", is_on_sqlite=True),
}
