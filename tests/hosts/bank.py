"""A service for uvicorn to run. Each word of a message is a payment, which goes in PostgreSQL."""

import asyncio
import os
from contextlib import asynccontextmanager

import asyncpg
from fastapi import FastAPI

from retinue import Agent, Supervisor, ToolContext
from retinue.testing import ScriptedModel, call

s = Supervisor(store="sqlite:///agents.db", drain_timeout=30)
stopping = asyncio.Event()


async def pay(word: str, ctx: ToolContext) -> str:
    """Pay. A "slow" payment outlasts its server, and a "joint" one waits for a second worker."""
    await ctx.deps.execute("INSERT INTO payments VALUES ($1, $2)", word, os.getpid())
    if word.startswith("slow"):
        await stopping.wait()
        await asyncio.sleep(0.2)
    while word.startswith("joint") and await workers(ctx.deps) < 2:
        await asyncio.sleep(0.02)
    return await ctx.deps.fetchval("SELECT 'paid ' || $1", word)


async def workers(pool):
    return await pool.fetchval("SELECT count(DISTINCT pid) FROM payments")


def reply(request):
    words = request.messages[0].text.split()
    results = [result.content for message in request.messages for result in message.results]
    return call(pay, word=words[len(results)]) if len(results) < len(words) else ", ".join(results)


@asynccontextmanager
async def lifespan(app):
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1) as pool, s:
        model = ScriptedModel(reply)
        s.host("teller", lambda id: Agent(model, tools=[pay], deps=pool), max_running=2)
        yield
        stopping.set()


app = FastAPI(lifespan=lifespan)


@app.post("/send/{id}")
async def send(id: str, text: str) -> str:
    handle = s.address("teller", id).send(text, key=text)
    await handle.accepted()
    return handle.id


@app.get("/result")
async def result(id: str) -> str:
    return (await (await s.handle(id)).result()).unwrap()
