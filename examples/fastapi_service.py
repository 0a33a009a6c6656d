"""A shop's support service on FastAPI and PostgreSQL, whose refunds wait for staff to approve.

    pip install 'retinue[postgres,serve]' asyncpg fastapi uvicorn
    export DATABASE_URL=postgresql://localhost/shop    # an empty database
    python examples/fastapi_service.py                 # fills it, and prints three tokens
    uvicorn examples.fastapi_service:app --timeout-graceful-shutdown 10

Set the tokens as ADA, BOB and SAM. Ada is a customer, and Sam is on the staff:

    api() { curl -N -H "Authorization: Bearer $1" "localhost:8000$2" "${@:3}"; }
    api $ADA /ai/agents/support/chat-1/messages --json '{"input": "Refund $40 on order 7."}'
    api $ADA /ai/handles/HANDLE/events                 # streams the turn, and waits with it
    api $SAM /staff/approvals                          # you may restart the server meanwhile
    api $SAM /staff/approvals/ID --json '{"allow": true}'

It runs on a scripted model. For a real one, set MODEL=anthropic:claude-haiku-4-5. Conversations
are kept in the same database, in the schema `retinue`, so any number of servers can share them.
"""

import asyncio
import hashlib
import os
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import asyncpg
from fastapi import APIRouter, Body, Depends, FastAPI, HTTPException, Request

from retinue import Agent, Budget, Deny, Hooks, Supervisor, ToolContext, tool
from retinue.models import ModelRequest
from retinue.serve import Caller, create_app
from retinue.testing import ScriptedModel, call

DATABASE_URL = os.environ["DATABASE_URL"]


# The agent. Its tools run on uvicorn's loop, so they share the application's pool. They take the
# customer from `ctx.context`, which `authorize` sets and neither the model nor the client can.


async def list_orders(ctx: ToolContext[asyncpg.Pool]) -> list[dict[str, Any]]:
    """List this customer's orders."""
    query = "SELECT id, item, dollars FROM orders WHERE customer = $1 ORDER BY id"
    return [dict(row) for row in await ctx.deps.fetch(query, ctx.context["customer"])]


@tool(approval=True, idempotent=True)
async def refund(order: int, dollars: int, ctx: ToolContext[asyncpg.Pool]) -> str:
    """Refund all or part of one of this customer's orders."""
    # After a crash this runs again with the same call id, so that id is the refund's key.
    async with ctx.deps.acquire() as db, db.transaction():
        query = "SELECT dollars FROM orders WHERE id = $1 AND customer = $2 FOR UPDATE"
        if (paid := await db.fetchval(query, order, ctx.context["customer"])) is None:
            return f"You have no order {order}."
        query = "SELECT coalesce(sum(dollars), 0) FROM refunds WHERE order_id = $1 AND id <> $2"
        left = paid - await db.fetchval(query, order, ctx.call_id)
        if not 0 < dollars <= left:
            return f"Nothing was refunded. Order {order} has ${left} left to refund."
        query = "INSERT INTO refunds VALUES ($1, $2, $3) ON CONFLICT (id) DO NOTHING"
        await db.execute(query, ctx.call_id, order, dollars)
    return f"Refunded ${dollars} on order {order}."


def script(request: ModelRequest) -> object:
    """Stands in for a model. It passes on what a tool says, a word at a time."""
    last = request.messages[-1]
    if last.results:
        return re.findall(r"\S+\s*", last.results[0].content)
    if asked := re.search(r"refund \$(\d+) on order (\d+)", last.text, re.IGNORECASE):
        return call(refund, order=int(asked[2]), dollars=int(asked[1]))
    return call(list_orders)


MODEL = os.environ.get("MODEL") or ScriptedModel(script, record=False)


def support(conversation: str) -> Agent:
    return Agent(
        MODEL,
        system="You help a shop's customers with their orders. Staff review each refund.",
        tools=[list_orders, refund],
        deps=app.state.pool,
        hooks=Hooks(approve="defer"),  # The request is stored, and waits for `s.decide`.
    )


# Sign-in. This is a stand-in: replace it with your own sessions or single sign-on.


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


async def current_user(request: Request) -> asyncpg.Record:
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    query = "SELECT id, is_staff FROM users WHERE token_digest = $1"
    if (user := await app.state.pool.fetchrow(query, digest(token))) is None:
        raise HTTPException(401, "Sign in first.", {"WWW-Authenticate": "Bearer"})
    return user


# The application

s = Supervisor(store=DATABASE_URL, drain_timeout=20)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    # The supervisor closes first, so calls that are running can finish with the pool.
    async with asyncpg.create_pool(DATABASE_URL) as app.state.pool, s:
        s.host("support", support)
        yield


async def authorize(request: Request) -> Caller:
    """A customer reaches only their own conversations, and cannot approve a refund."""
    user = await current_user(request)
    return Caller(
        user["id"],
        kinds=[] if user["is_staff"] else ["support"],
        context={"customer": user["id"]},
        budget=Budget(requests=10),
    )


async def require_staff(request: Request) -> None:
    if not (await current_user(request))["is_staff"]:
        raise HTTPException(403, "This is for staff.")


staff = APIRouter(dependencies=[Depends(require_staff)])


@staff.get("/approvals")
async def waiting_approvals() -> list[dict[str, Any]]:
    return [
        {"id": each.id, "customer": each.context["customer"], each.tool: each.arguments}
        for each in await s.approvals()
    ]


@staff.post("/approvals/{id}", status_code=204)
async def decide(id: str, allow: Annotated[bool, Body(embed=True)]) -> None:
    if not await s.decide(id, allow or Deny("Our staff declined this refund.")):
        raise HTTPException(404, "This request is not waiting.")


app = FastAPI(lifespan=lifespan)
app.mount("/ai", create_app(s, authorize=authorize))
app.include_router(staff, prefix="/staff")


# Sample data

TABLES = """
CREATE TABLE users (id int PRIMARY KEY, name text, is_staff bool, token_digest bytea UNIQUE);
CREATE TABLE orders (id int PRIMARY KEY, customer int REFERENCES users, item text, dollars int);
CREATE TABLE refunds (id text PRIMARY KEY, order_id int REFERENCES orders, dollars int);
INSERT INTO users VALUES (1, 'ada', false), (2, 'bob', false), (3, 'sam', true);
INSERT INTO orders VALUES (7, 1, 'lamp', 40), (8, 2, 'desk', 900);
"""


async def fill_database() -> None:
    async with asyncpg.create_pool(DATABASE_URL, min_size=1) as pool:
        await pool.execute(TABLES)
        for name in ("ada", "bob", "sam"):
            token = secrets.token_hex(24)
            query = "UPDATE users SET token_digest = $1 WHERE name = $2"
            await pool.execute(query, digest(token), name)
            print(f"{name.upper()}={token}")


if __name__ == "__main__":
    asyncio.run(fill_database())
