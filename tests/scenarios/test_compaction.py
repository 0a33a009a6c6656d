import anyio
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from retinue import (
    Agent,
    Compacted,
    CompactionFailed,
    Hooks,
    Message,
    ModelFailure,
    PromptCompactor,
    RetinueError,
    Supervisor,
    Text,
    ToolCall,
    ToolResult,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import assert_sound, echo, guarded, outcomes, scripted
from tests.support.hosts import each_host

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@st.composite
def histories(draw):
    messages = []
    for kind in draw(st.lists(st.sampled_from(["user", "assistant", 1, 2, 3]), max_size=8)):
        text = "x" * draw(st.integers(1, 200))
        if isinstance(kind, str):
            messages.append(Message(kind, (Text(text),)))
            continue
        ids = [f"{len(messages)}.{n}" for n in range(kind)]
        messages.append(Message("assistant", tuple(ToolCall(id, "echo", {}) for id in ids)))
        answers = tuple(ToolResult(id, "echo", text) for id in ids)
        groups = [answers] if draw(st.booleans()) else [(answer,) for answer in answers]
        messages += [Message("tool", group) for group in groups]
    return tuple(messages)


def gist(threshold):
    return PromptCompactor(ScriptedModel(lambda _: "GIST"), threshold_tokens=threshold)


async def compacted(history, compactor):
    """The history after `compact()`, and the code of its error."""
    async with Supervisor() as s:
        agent = s.spawn(Agent(ScriptedModel([]), history=history, compactor=compactor))
        try:
            await agent.compact()
        except RetinueError as error:
            return agent.messages, error.code
    return agent.messages, None


@seeded
@given(histories(), st.integers(1, 600))
def test_trimming_by_summary_never_splits_a_pair(history, threshold):
    after, code = trio.run(compacted, history, gist(threshold))
    assert code is None
    assert_sound(after)
    assert after == history or "GIST" in after[0].text
    assert after[1:] == history[len(history) - len(after[1:]) :]


@each_host
@seeded
@given(histories(), st.integers(0, 12))
def test_trimming_by_a_window_that_splits_a_pair_is_rejected(host_loop, history, cut):
    splits = cut < len(history) and history[cut].role == "tool"
    expected = (history, "COMPACTION_INVALID_MESSAGES") if splits else (history[cut:], None)
    assert anyio.run(compacted, history, lambda kept: kept[cut:], backend=host_loop) == expected


async def test_trimming_waits_for_a_call_that_awaits_approval(s, autojump_clock):
    paid, hooks = [], Hooks(approve="defer")
    agent = scripted(call("pay"), "done", tools=[guarded(paid)], hooks=hooks, compactor=gist(999))
    handle = s.spawn(agent).send("go")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(agent.compact)
        await trio.sleep(1)
        assert await s.decide((await s.approvals())[0].id, True)
    assert outcomes((await handle.result()).turn.messages) == [("paid 1", False)]
    assert (paid, len(agent.messages)) == ([1], 1)


async def test_compaction_runs_between_the_steps_of_one_turn_even_after_a_failure(s):
    model = ScriptedModel([call("echo", text="x" * 200)] * 39 + ["done"])
    writer = ScriptedModel([ModelFailure("down", "api_error", 500)] + ["GIST"] * 40)
    compactor = PromptCompactor(writer, threshold_tokens=1000)
    handle = s.spawn(Agent(model, tools=[echo], compactor=compactor)).send("go")
    kinds = [type(e) async for e in handle.events() if isinstance(e, Compacted | CompactionFailed)]
    result = await handle.result()
    assert kinds == [CompactionFailed] + [Compacted] * 4
    assert (result.response, result.usage.requests) == ("done", 45)
    assert max(len(request.messages) for request in model.requests) < 25
