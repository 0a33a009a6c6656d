"""What the console's page is served with, and what its reads refuse."""

import pytest

from tests.serve.kit import client_for

READS = ["agents", "turns/echo/1?last=1", "times/none"]


@pytest.mark.parametrize(
    ("path", "media_type"), [("/", "text/html"), ("/console/static/main.js", "text/javascript")]
)
async def test_the_files_need_no_token_and_have_a_strict_policy(client, path, media_type):
    async with client_for(client.base_url, "wrong") as stranger:
        response = await stranger.get(path)
    assert response.headers["content-type"].startswith(media_type)
    rules = dict(
        rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; ")
    )
    assert rules["default-src"] == rules["frame-ancestors"] == "'none'"
    assert set(rules.values()) == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize("name", ["missing.js", "..%2Fpages.py"])
async def test_no_other_file_is_served(client, name):
    assert (await client.get(f"/console/static/{name}")).status_code == 404


@pytest.mark.parametrize("read", READS)
async def test_the_reads_need_the_token(client, read):
    async with client_for(client.base_url, "wrong") as stranger:
        assert (await stranger.get(f"/console/api/{read}")).status_code == 401
    assert (await client.get(f"/console/api/{read}")).status_code == 200


async def test_a_bad_count_is_refused_by_name(client):
    response = await client.get("/console/api/times/none?since=-1")
    assert (response.status_code, response.json()["error"]["details"]) == (400, {"field": "since"})
