"""A FastAPI service on a bridge, which streams an agent and aborts a turn whose client leaves."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI
from fastapi.responses import StreamingResponse

from retinue import Agent, Result, TextDelta, tool
from retinue.bridge import Async, Bridge, HandleProxy, SupervisorProxy

MODEL = "anthropic:claude-haiku-4-5"

Turn = HandleProxy[Async, Result[str]]


async def query_database(order: int) -> str:
    await asyncio.sleep(0.1)  # asyncpg, or any other asyncio library, works here
    return f"Order {order} shipped on Monday."


@tool(asyncio=True)
async def order_status(order: int) -> str:
    """Say where an order is."""
    return await query_database(order)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with Bridge(drain_timeout=10) as s:
        s.host("support", lambda id: Agent(MODEL, tools=[order_status]))
        app.state.agents = s
        yield


app = FastAPI(lifespan=lifespan)


async def turn(customer: str, text: Annotated[str, Body(embed=True)]) -> AsyncIterator[Turn]:
    """A dependency always ends with its request. A response's generator may just be dropped."""
    s: SupervisorProxy[Async] = app.state.agents
    handle = s.address("support", customer).send(text)
    try:
        yield handle
    finally:
        handle.cancel("the client left")  # nothing happens if it has settled


@app.post("/chat/{customer}")
async def chat(handle: Annotated[Turn, Depends(turn)]) -> StreamingResponse:
    async def pieces() -> AsyncIterator[str]:
        async for event in handle.events():
            if isinstance(event, TextDelta):
                yield event.text
        if not (result := await handle.result()).ok:
            yield f"\n{result.error.message}"

    return StreamingResponse(pieces(), media_type="text/plain")
