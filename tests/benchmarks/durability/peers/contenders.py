"""The turn of `workload.py` in each library, which stores every step before the next begins.

The peers do the least that they can: their messages are plain lists, and their model is a function.
Each is imported only in the process that measures it.
"""

import operator
from collections.abc import Callable
from contextlib import asynccontextmanager
from typing import Annotated, NamedTuple, TypedDict

from retinue import Supervisor
from tests.benchmarks.durability.workload import KIND, host, look_up

CONNECTIONS = 20
ORDER, ANSWER = "7", "Order 7 has shipped."
QUESTION = ["user", ORDER]


class Calls(NamedTuple):
    """What the workloads ask of an open contender. Each takes a conversation's id."""

    turn: Callable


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


@asynccontextmanager
async def retinue(url):
    async def turn(id):
        assert (await s.address(KIND, id).ask(ORDER)).unwrap() == ANSWER

    async with Supervisor(store=url) as s:
        host(s)
        yield Calls(turn)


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

    DBOS.launch()
    try:
        yield Calls(turn)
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

    plan = StateGraph(Conversation).add_node(request).add_node(run_tool).set_entry_point("request")
    plan.add_conditional_edges("request", route).add_edge("run_tool", "request")
    async with full_pool(url, prepare_threshold=0, row_factory=dict_row) as pool:
        saver = AsyncPostgresSaver(pool)
        await saver.setup()
        graph = plan.compile(checkpointer=saver)
        yield Calls(turn)


@asynccontextmanager
async def bare_commits(url):
    """A turn is five inserts of 200 bytes: for its start, its three steps and its end."""

    async def turn(id):
        async with pool.connection() as db:
            for _ in range(5):
                await db.execute("INSERT INTO steps VALUES (DEFAULT, %s, %s)", (id, bytes(200)))

    async with full_pool(url) as pool:
        async with pool.connection() as db:
            await db.execute("CREATE TABLE steps (id bigserial PRIMARY KEY, turn text, data bytea)")
        yield Calls(turn)


CONTENDERS = {
    "trio": Contender("Retinue, trio", retinue, "trio"),
    "asyncio": Contender("Retinue, asyncio", retinue),
    "dbos": Contender("DBOS", dbos, is_peer=True),
    "langgraph": Contender("LangGraph", langgraph, is_peer=True),
    "bare": Contender("Bare commits", bare_commits),
    "sqlite": Contender("Retinue on SQLite, trio", retinue, "trio", is_on_sqlite=True),
}
