import pytest

from retinue import Agent, ProviderTool, RetinueError, ToolRegistry, generate, web_search
from retinue.models import Fallback
from retinue.testing import ScriptedModel, call
from tests.agents.kit import results


async def secret():
    return "found"


async def test_an_agent_sees_changes_at_its_next_step():
    async def unlock():
        registry.add(secret)
        return [registry.remove("unlock"), registry.remove("unlock")]

    registry = ToolRegistry([unlock])
    model = ScriptedModel([call(unlock), call(secret), call(unlock), "done"])
    result = await generate(model, "go", registry=registry)
    assert [[t.name for t in r.tools] for r in model.requests[:2]] == [["unlock"], ["secret"]]
    assert [m.parts[0].content for m in result.turn.messages if m.role == "tool"] == [
        "[true,false]",
        "found",
        "Unknown tool 'unlock'. The tools are: secret.",
    ]
    assert "secret" in registry
    assert len(registry) == 1


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"tools": [secret, secret]}, "TOOL_REGISTRY_DUPLICATE"),
        ({"tools": [secret], "registry": ToolRegistry()}, "TOOL_OPTIONS_CONFLICT"),
        ({"tools": secret}, "INVALID_OPTIONS"),
    ],
)
def test_a_bad_set_of_tools_is_refused_at_once(options, code):
    with pytest.raises(RetinueError) as caught:
        Agent(ScriptedModel([]), **options)
    assert caught.value.code == code


async def search(query: str) -> str:
    return f"pages about {query}"


def searching(*replies):
    model = ScriptedModel(replies)
    model.native_search = True
    return model


async def test_a_model_with_native_search_is_offered_only_that():
    model = searching("done")
    await generate(model, "Hi", tools=[web_search(fallback=search)])
    assert list(model.requests[0].tools) == [ProviderTool("web_search")]


async def test_a_model_without_it_calls_the_fallback():
    model = ScriptedModel([call("search", query="owls"), "done"])
    result = await generate(model, "Hi", tools=[web_search(fallback=search)])
    assert [tool.name for tool in model.requests[0].tools] == ["search"]
    assert results(result.turn.messages)[0].content == "pages about owls"


@pytest.mark.parametrize("combine", [lambda m: m, lambda m: Fallback(searching(), m)])
async def test_with_neither_it_raises_before_any_request(combine):
    model = ScriptedModel(["done"])
    with pytest.raises(RetinueError, match="fallback=") as raised:
        await generate(combine(model), "Hi", tools=[web_search()])
    assert (raised.value.code, model.requests) == ("WEB_SEARCH_FALLBACK_NOT_CONFIGURED", [])


async def test_a_providers_tool_is_passed_on_and_never_run_here():
    tool = ProviderTool("code_interpreter", {"container": {"type": "auto"}})
    model = ScriptedModel([call("code_interpreter"), "done"])
    result = await generate(model, "Hi", tools=[tool])
    assert list(model.requests[0].tools) == [tool]
    assert results(result.turn.messages)[0].is_error


def test_its_name_and_config_are_checked_at_once():
    with pytest.raises(RetinueError, match="JSON"):
        Agent(searching(), tools=[ProviderTool("search", {"x": object()})])
    with pytest.raises(RetinueError, match="already a tool"):
        Agent(searching(), tools=[web_search(), ProviderTool("web_search")])
