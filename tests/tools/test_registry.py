import pytest

from retinue import Agent, RetinueError, ToolRegistry, generate
from retinue.testing import ScriptedModel, call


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
