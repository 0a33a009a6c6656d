"""What `authorize` is given, what it may answer, and where the app may be mounted."""

import logging
from urllib.parse import unquote

import fastapi
import httpx2
import pytest
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.routing import Mount

from retinue import RetinueError, Supervisor
from retinue.serve import Caller, create_app
from tests.serve.kit import BEARER, TOKEN, send, settled
from tests.serve.users import JSON, SECRET, by_cookie, desk

ADA = {"Cookie": "user=ada", **JSON}


def client_of(app, prefix="", headers=ADA, **options):
    transport = httpx2.ASGITransport(app, **options)
    return httpx2.AsyncClient(transport=transport, base_url=f"http://app{prefix}", headers=headers)


async def get(s, authorize, path="/approvals", headers=ADA, **options):
    async with client_of(create_app(s, authorize=authorize, **options), headers=headers) as client:
        return await client.get(path)


@pytest.mark.parametrize(
    ("options", "words"), [({}, "token=, authorize= or both"), ({"authorize": True}, "a function")]
)
def test_an_app_needs_a_way_to_know_its_callers(options, words):
    with pytest.raises(RetinueError, match=words):
        create_app(Supervisor(), **options)


@pytest.mark.parametrize("nobody", [None, False, "", 0, {}])
async def test_anything_false_is_nobody(s, nobody):
    async def authorize(request):
        await trio.lowlevel.checkpoint()
        return nobody and Caller("ada")

    response = await get(s, authorize)
    assert (response.status_code, response.json()["error"]["code"]) == (401, "UNAUTHORIZED")


def raising(error):
    def authorize(request):
        raise error

    return authorize


@pytest.mark.parametrize(
    ("authorize", "logged"),
    [
        (lambda _: True, "must return a Caller"),
        (lambda _: {"name": SECRET}, "must return a Caller"),
        (lambda _: Caller(None), "a str, an int or a UUID"),
        (raising(KeyError(SECRET)), SECRET),
        (raising(RetinueError(SECRET, code="NOT_FOUND")), SECRET),
    ],
)
async def test_a_fault_in_it_is_logged_and_lets_nobody_in(s, caplog, authorize, logged):
    with caplog.at_level(logging.ERROR, "retinue.serve"):
        response = await get(s, authorize)
    assert (response.status_code, response.json()["error"]["code"]) == (500, "SERVER_ERROR")
    assert SECRET not in response.text
    assert logged in caplog.text


async def test_an_http_exception_keeps_its_status_detail_and_headers(s):
    response = await get(s, raising(HTTPException(429, "Slow down.", {"Retry-After": "30"})))
    assert (response.status_code, response.headers["retry-after"]) == (429, "30")
    assert response.json()["error"]["message"] == "Slow down."
    response = await get(s, raising(fastapi.HTTPException(403, {"plan": "free"})))
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (403, "FORBIDDEN")
    assert error["details"] == {"plan": "free"}


async def test_only_the_right_token_makes_an_operator_of_a_signed_in_user(s):
    wrong = {"Authorization": "Bearer the-applications-own"}
    for headers, status in (ADA | BEARER, 200), (ADA | wrong, 403), (wrong, 401):
        response = await get(s, by_cookie, "/tree", headers, token=TOKEN)
        assert response.status_code == status
    assert (await get(s, by_cookie, "/tree", {"Authorization": "Bearer None"})).status_code == 401


async def test_health_and_the_token_do_not_depend_on_it(s):
    broken = raising(ConnectionError())
    assert (await get(s, broken, "/healthz")).status_code == 200
    assert (await get(s, broken, "/tree", BEARER, token=TOKEN)).status_code == 200


async def test_without_a_token_only_an_operator_gets_the_console(s):
    for name, status in ("", 401), ("ada", 403), ("staff", 200):
        assert (await get(s, by_cookie, "/", {"Cookie": f"user={name}"})).status_code == status


async def test_it_sees_the_request_as_the_outer_app_does(s):
    seen = []

    def authorize(request):
        seen.append((request.app, request.state.user, request.url.path, request.path_params))
        return Caller(request.state.user, kinds=["desk"])

    app = fastapi.FastAPI()
    app.mount("/{team}/ai", create_app(s, authorize=authorize))

    @app.middleware("http")
    async def sign_in(request, call_next):
        request.state.user = "ada"
        return await call_next(request)

    s.host("desk", desk)
    async with client_of(app) as client:
        assert (await client.get("/red/ai/agents/desk/zoë/messages")).json() == []
    assert seen == [(app, "ada", "/red/ai/agents/desk/zoë/messages", {"team": "red"})]


def mounted(*prefixes):
    def wrap(app):
        for prefix in reversed(prefixes):
            app = Starlette(routes=[Mount(prefix, app)])
        return app

    return wrap


def behind_proxy(inner, *, adds_to_path):
    """The proxy strips /edge. Uvicorn puts its `root_path` back in the path, and others do not."""

    def wrap(app):
        app = inner(app)

        async def proxied(scope, receive, send):
            changed = {"root_path": "/edge"}
            if not adds_to_path:
                changed |= {"path": scope["path"][5:], "raw_path": scope["raw_path"][5:]}
            await app(scope | changed, receive, send)

        return proxied

    return wrap


def rewritten(app):
    """A middleware has changed the path, and left the path as it was sent."""

    async def rewrite(scope, receive, send):
        await mounted("/ai")(app)(scope | {"path": scope["path"][3:]}, receive, send)

    return rewrite


@pytest.mark.parametrize(
    ("wrap", "prefix", "shown"),
    [
        (mounted(""), "", "/"),
        (mounted("/agents"), "/agents", "/agents"),
        (mounted("/handles", "/v1/agents"), "/handles/v1/agents", "/handles/v1/agents"),
        (mounted("/équipe un"), "/%C3%A9quipe%20un", "/%C3%A9quipe%20un"),
        (mounted("/a/b"), "/%61%2fb", "/a/b"),
        (mounted("/{id}/ai"), "/50%25/ai", "/50%25/ai"),
        (behind_proxy(mounted("/ai"), adds_to_path=True), "/edge/ai", "/edge/ai"),
        (behind_proxy(mounted(), adds_to_path=False), "/edge", "/edge"),
        (rewritten, "/v2/ai", "/ai"),
    ],
)
async def test_it_works_under_any_prefix(s, wrap, prefix, shown):
    s.host("desk", desk)
    ids = ["a%2Fb", "a%252Fb", "%2f%2F", "zo%C3%AB%3F%23"]
    async with client_of(wrap(create_app(s, token=TOKEN, authorize=by_cookie)), prefix) as ada:
        for id in ids:
            await settled(ada, await send(ada, id, f"desk/{id}"))
        assert (await ada.get("/openapi.json")).json()["servers"] == [{"url": shown}]
        assert (await ada.get("/tree")).status_code == 403
        del ada.headers["Cookie"]
        assert (await ada.get("/approvals")).status_code == 401
        for path in ("/", "/console/static/main.js", "/healthz"):
            assert (await ada.get(path)).status_code == 200
    for id in ids:
        assert (await s.address("desk", f"ada/{unquote(id)}").history())[0].text == id
