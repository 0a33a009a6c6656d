"""The turn of `workload.py` in LangGraph. `against_langgraph.py` runs it, in any environment.

The graph is the leanest that does the work: two plain nodes, with no chat model and no `ToolNode`.
It prints the seconds that the turns took, on the clock and of CPU.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

PRAGMAS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
SETTINGS = "SELECT * FROM pragma_journal_mode, pragma_synchronous"


def model(state):
    last = state["messages"][-1]
    if isinstance(last, ToolMessage):
        return {"messages": [AIMessage(last.content)]}
    call = {"name": "look_up", "args": {"order": int(last.content)}, "id": f"call-{last.content}"}
    return {"messages": [AIMessage("", tool_calls=[call])]}


def tools(state):
    (call,) = state["messages"][-1].tool_calls
    text = f"Order {call['args']['order']} has shipped."
    return {"messages": [ToolMessage(text, tool_call_id=call["id"])]}


def route(state):
    return "tools" if state["messages"][-1].tool_calls else END


def on_the_loop(function):
    """An async graph would send a plain function to a thread."""

    async def node(state):
        return function(state)

    return node


def build(saver, adapt=lambda function: function):
    graph = StateGraph(MessagesState)
    graph.add_node("model", adapt(model))
    graph.add_node("tools", adapt(tools))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", adapt(route))
    graph.add_edge("tools", "model")
    return graph.compile(checkpointer=saver)


def turn(id, order):
    return {"messages": [HumanMessage(str(order))]}, {"configurable": {"thread_id": str(id)}}


def since(wall=0.0, cpu=0.0):
    return time.perf_counter() - wall, time.process_time() - cpu


def check(state, order):
    assert state["messages"][-1].content == f"Order {order} has shipped."
    assert len(state["messages"]) == 4 * (order + 1)


async def with_asyncio(path, conversations, turns):
    async def converse(id, turns):
        for order in range(turns):
            check(await graph.ainvoke(*turn(id, order), durability="sync"), order)

    async with AsyncSqliteSaver.from_conn_string(path) as saver:
        await saver.conn.executescript(PRAGMAS)
        graph = build(saver, on_the_loop)
        await converse("warm-up", 1)
        began = since()
        await asyncio.gather(*(converse(id, turns) for id in range(conversations)))
        seconds = since(*began)
        assert await saver.conn.execute_fetchall(SETTINGS) == [("wal", 2)]
    return seconds


def with_threads(path, conversations, turns):
    def converse(id, turns=turns):
        for order in range(turns):
            check(graph.invoke(*turn(id, order), durability="sync"), order)

    with SqliteSaver.from_conn_string(path) as saver, ThreadPoolExecutor(conversations) as pool:
        saver.conn.executescript(PRAGMAS)
        graph = build(saver)
        converse("warm-up", 1)
        began = since()
        list(pool.map(converse, range(conversations)))
        seconds = since(*began)
        assert saver.conn.execute(SETTINGS).fetchall() == [("wal", 2)]
    return seconds


if __name__ == "__main__":
    style, path, *counts = sys.argv[1:]
    job = (path, *map(int, counts))
    print(*(asyncio.run(with_asyncio(*job)) if style == "asyncio" else with_threads(*job)))
