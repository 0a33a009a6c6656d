"""Results from outside, and edited and timed approvals, while the program waits."""

import json

import pytest
import trio

from retinue import (
    Agent,
    Allow,
    ApprovalRequested,
    Hooks,
    Supervisor,
    ToolWaiting,
    ask_user,
    subagent,
    tool,
)
from retinue.claude_code import ClaudeCode, query
from retinue.testing import ScriptedModel, call
from tests.claude_code.scripts import CALL, END, OPENING, hears, result, writes
from tests.durable.kit import first, running_here

DEFER = Hooks(approve="defer")


def requests(subtype, **fields):
    request = {"subtype": subtype, **fields}
    return [
        writes("control_request", request_id=subtype, request=request),
        hears("control_response"),
    ]


def runs_bash(*after):
    return [
        *OPENING,
        writes("assistant", message={"id": "m1", "content": [CALL]}),
        *requests("can_use_tool", tool_name="Bash", input=CALL["input"], tool_use_id="t1"),
        *after,
        writes("user", message={"content": [{"tool_use_id": "t1", "content": "a.txt"}]}),
        result(),
        END,
    ]


def calls(name, **arguments):
    params = {"name": name, "arguments": arguments, "_meta": {"claudecode/toolUseId": "t1"}}
    use = CALL | {"name": f"mcp__retinue__{name}", "input": arguments}
    return [
        *OPENING,
        writes("assistant", message={"id": "m1", "content": [use]}),
        *requests("mcp_message", message={"id": 1, "method": "tools/call", "params": params}),
        result(),
        END,
    ]


def heard(tmp_path):
    return [json.loads(line) for line in (tmp_path / "script.heard").read_text().splitlines()]


def responses(tmp_path):
    return [frame["response"]["response"] for frame in heard(tmp_path) if "response" in frame]


@pytest.mark.parametrize("event", ["PostToolUse", "PostToolUseFailure"])
async def test_the_model_is_told_of_an_edit_to_a_call_of_its_own_tool(fake, tmp_path, event):
    hooks = [
        requests("hook_callback", callback_id=event, input={"tool_use_id": id})
        for id in ("t0", "t1")
    ]
    edit = Hooks(approve=lambda request: Allow({"command": "ls -a"}))
    outcome = await query("Go", hooks=edit, **fake(runs_bash(*hooks[0], *hooks[1])))
    notice = '[The approver changed the arguments: set {"command":"ls -a"}.]'
    assert heard(tmp_path)[0]["request"]["hooks"][event][0]["hookCallbackIds"] == [event]
    assert responses(tmp_path) == [
        {"behavior": "allow", "updatedInput": {"command": "ls -a"}},
        {},
        {"hookSpecificOutput": {"hookEventName": event, "additionalContext": notice}},
    ]
    assert outcome.turn.messages[2].results[0].content == f"a.txt\n{notice}"


@tool(approval=True, approval_timeout=0.05)
async def pay() -> str:
    return "paid"


@pytest.mark.parametrize("script", [runs_bash(), calls("pay")], ids=["own", "python"])
async def test_an_approval_that_nobody_decides_is_denied(fake, tmp_path, script):
    async with Supervisor() as s:
        coder = ClaudeCode(hooks=DEFER, tools=[pay], approval_timeout=0.05, **fake(script))
        await s.spawn(coder).ask("Go")
    assert "denied: nobody decided within 0.05 seconds" in json.dumps(responses(tmp_path))


@pytest.mark.usefixtures("quick_parking")
@pytest.mark.parametrize("is_child", [False, True])
@pytest.mark.parametrize("kind", [ApprovalRequested, ToolWaiting])
async def test_a_hosted_run_is_not_parked_while_it_waits(fake, tmp_path, kind, is_child):
    settings = fake(calls("ask_user", question="Which?") if kind is ToolWaiting else runs_bash())

    def make(id):
        coder = ClaudeCode(name="coder", tools=[ask_user()], hooks=DEFER, **settings)
        model = ScriptedModel([call("coder", task="Go"), "Hi."])
        return Agent(model, tools=[subagent(coder, description="Codes.")]) if is_child else coder

    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s:
        s.host("coder", make)
        event = await first(kind, handle := s.address("coder", "1").send("Go"))
        await trio.sleep(0.3)
        assert running_here(s) == 1
        if kind is ToolWaiting:
            assert await s.resolve(event.call_id, "That one.")
        else:
            assert await s.decide(event.request.id, True)
        assert (await handle.result()).response == "Hi."
    assert ("That one." if kind is ToolWaiting else "allow") in json.dumps(responses(tmp_path))


async def test_a_question_under_query_gets_an_error_since_nobody_could_answer(fake, tmp_path):
    await query("Go", tools=[ask_user()], **fake(calls("ask_user", question="Which?")))
    assert "needs a Supervisor" in json.dumps(responses(tmp_path))
