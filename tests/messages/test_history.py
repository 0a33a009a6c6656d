import pytest

from retinue import Agent, Message, RetinueError, Text, ToolCall, ToolResult, generate
from retinue.testing import ScriptedModel, call

USER = Message("user", (Text("go"),))


def calls(*ids):
    return Message("assistant", tuple(ToolCall(id, "t", {}) for id in ids))


def results(*ids):
    return Message("tool", tuple(ToolResult(id, "t", "") for id in ids))


def taken(history):
    return Agent(ScriptedModel([]), history=history).messages


@pytest.mark.parametrize(
    ("history", "fault"),
    [
        ([USER, calls("a", "b"), results("a")], "'b' has no result"),
        ([USER, calls("a"), USER, results("a")], "message 2 comes before the result"),
        ([USER, calls("a"), results("a", "a")], "no such call is waiting"),
        ([USER, calls("a", "a"), results("a")], "two tool calls"),
        ([Message("user", calls("a").parts)], "cannot hold ToolCall"),
        ([Message("system", ())], "system"),
        (["hello"], "not a sequence of Message"),
        (None, "not a sequence of Message"),
    ],
)
def test_an_invalid_history_is_refused_with_its_fault(history, fault):
    with pytest.raises(RetinueError, match=fault) as caught:
        taken(history)
    assert caught.value.code == "INVALID_OPTIONS"


def test_results_may_come_in_any_order_and_in_several_messages():
    history = (USER, calls("a", "b"), results("b"), results("a"))
    assert taken(iter(history)) == history


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"value": value}
    return value


@pytest.mark.parametrize("depth", [*range(96, 103), 5000])
async def test_a_history_is_taken_back_however_deep_the_arguments_were(depth):
    result = await generate(ScriptedModel([call("t", **nested(depth)), "done"]), "go")
    assert taken(result.turn.messages) == result.turn.messages


def test_arguments_in_a_history_may_nest_100_levels():
    def history(depth):
        return USER, Message("assistant", (ToolCall("a", "t", nested(depth)),)), results("a")

    assert taken(history(100)) == history(100)
    with pytest.raises(RetinueError, match="more than 100 levels"):
        taken(history(101))
