"""A FastAPI service with the usual middleware, and with agents mounted in it, for uvicorn."""

import asyncio
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware

from retinue import Supervisor
from retinue.serve import Caller, create_app
from tests.serve.kit import TOKEN
from tests.serve.users import desk

s = Supervisor(store=os.environ.get("STORE"), drain_timeout=0)
sleepers, requests = set(), set()


async def nap() -> str:
    """Wait for ever, on asyncio."""
    sleepers.add(task := asyncio.current_task())
    try:
        await asyncio.Event().wait()
    finally:
        sleepers.remove(task)


async def authorize(request):
    async with asyncio.timeout(30):
        await asyncio.sleep(0)
    name = request.session.get("user")
    return name and Caller(name, kinds=["desk"], context={"who": name, "via": request.state.via})


@asynccontextmanager
async def lifespan(app):
    async with s:
        s.host("desk", lambda id: desk(id, nap))
        yield


agents = create_app(s, token=TOKEN, authorize=authorize)


async def counted(scope, receive, send):
    requests.add(id(scope))
    try:
        await agents(scope, receive, send)
    finally:
        requests.remove(id(scope))


app = FastAPI(lifespan=lifespan)
app.mount("/ai", counted)


@app.middleware("http")
async def mark(request, call_next):
    request.state.via = request.app.title
    return await call_next(request)


app.add_middleware(GZipMiddleware, minimum_size=1)
app.add_middleware(SessionMiddleware, secret_key="for the tests")
app.add_middleware(CORSMiddleware, allow_origins=["https://shop.example"], allow_methods=["*"])


@app.post("/sign-in/{name}")
async def sign_in(name: str, request: Request):
    request.session["user"] = name


@app.get("/busy")
async def busy():
    return {"tools": len(sleepers), "requests": len(requests)}
