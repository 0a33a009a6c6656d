import pytest

from retinue import RetinueError, generate
from tests.models.protocols.gemini import MODEL, says
from tests.support.server import serve


@pytest.mark.parametrize(
    ("name", "resource"),
    [
        ("gemini-2.5-pro", "models/gemini-2.5-pro"),
        ("models/gemini-2.5-pro", "models/gemini-2.5-pro"),
        ("tunedModels/mine", "tunedModels/mine"),
        ("../a b?c#d", "models/..%2Fa%20b%3Fc%23d"),
    ],
)
async def test_the_name_stays_in_its_place_and_the_key_in_a_header(name, resource):
    async with serve(says("Hello")) as server:
        await generate(MODEL(name, base_url=server.url, api_key="given-key"), "Hi")
    [request] = server.requests
    assert request.path == f"/v1beta/{resource}:streamGenerateContent?alt=sse"
    assert request.headers["x-goog-api-key"] == "given-key"


@pytest.mark.parametrize(("google", "sent"), [("google-key", "google-key"), ("", "gemini-key")])
async def test_the_variables_are_those_of_googles_sdk(monkeypatch, google, sent):
    async with serve(says("Hello")) as server:
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", f"{server.url}/")
        monkeypatch.setenv("GEMINI_API_KEY", "gemini-key")
        monkeypatch.setenv("GOOGLE_API_KEY", google)
        assert (await generate(MODEL("gemini-2.5-pro"), "Hi")).ok
    assert server.requests[0].headers["x-goog-api-key"] == sent


def test_a_missing_key_names_its_variable():
    with pytest.raises(RetinueError, match="GEMINI_API_KEY"):
        MODEL("gemini-2.5-pro")
