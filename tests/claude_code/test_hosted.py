"""A hosted `ClaudeCode` keeps its session in the store, and never repeats a prompt."""

import json
import sys

import pytest
import trio

from retinue import (
    Agent,
    ApprovalRequested,
    Hooks,
    ProcessError,
    ResultError,
    Supervisor,
    TurnStarted,
    subagent,
)
from retinue.claude_code import ClaudeCode
from retinue.messages.history import checked
from retinue.testing import ScriptedModel, call
from tests.claude_code.real import options, running_in, says
from tests.claude_code.scripts import END, GREETING, OPENING, hears, result, writes
from tests.durable.kit import first, until
from tests.support.server import serve

ANSWERS = [*OPENING, result(), END]
BASH = {"type": "tool_use", "id": "t1", "name": "Bash", "input": {}}
ASKS = [
    *OPENING,
    writes("assistant", message={"id": "m1", "content": [BASH]}),
    writes("control_request", request={"subtype": "can_use_tool", "tool_use_id": "t1"}),
    hears("control_request"),  # the interrupt
    result(is_error=True),
    END,
]
DEFER = Hooks(approve="defer")


@pytest.fixture
def store(tmp_path):
    return f"sqlite:///{tmp_path}/agents.db?patience=30"


def worker(store):
    return Supervisor(store=store, drain_timeout=0)


def coder(s, settings, id="1", **more):
    s.host("coder", lambda id: ClaudeCode(**settings, **more))
    return s.address("coder", id)


def starts(tmp_path):
    """The flags about sessions that each process was given."""
    lines = (tmp_path / "script.started").read_text().splitlines()
    return [[f for f in line.split() if f.startswith(("--resume", "--fork"))] for line in lines]


HOST = """
import json, sys, trio
from retinue import Supervisor
from retinue.claude_code import ClaudeCode

async def main():
    async with Supervisor(store=sys.argv[1]) as s:
        s.host("coder", lambda id: ClaudeCode(allowed_tools=["Bash"], **json.loads(sys.argv[2])))
        await trio.sleep_forever()

trio.run(main)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")
async def test_a_killed_workers_turn_raises_and_its_conversation_goes_on(store, tmp_path):
    pay = says(("Bash", {"command": "echo paid >> ledger; sleep 100"}))
    with trio.fail_after(90):
        async with serve(says("Plum."), pay, says("Back.")) as api, worker(store) as s:
            settings, address = options(tmp_path, api), s.address("coder", "1")
            _, paying, queued = [address.send(text) for text in ("One", "Pay", "Three")]
            arguments = f"{store}&lease=4", json.dumps(settings, default=str)
            host = await trio.lowlevel.open_process([sys.executable, "-c", HOST, *arguments])
            try:
                await until(lambda: "sleep" in running_in(settings["cwd"]).values())
            finally:
                host.kill()
                await host.wait()
            coder(s, settings)
            with pytest.raises(ProcessError, match="not run again"):
                await paying.result()
            back = await queued.result()
            assert running_in(settings["cwd"]) == {}
            history = await address.history()
    assert (back.response, back.usage.usd) == ("Back.", pytest.approx(0.0022))
    assert (settings["cwd"] / "ledger").read_text() == "paid\n"
    assert len(api.requests) == 3 and "Plum." in json.dumps(api.requests[2].json)
    assert [m.text for m in checked(history) if m.text] == ["One", "Plum.", "Pay", "Three", "Back."]


async def test_after_a_rewind_the_real_program_knows_just_the_turns_that_are_left(store, tmp_path):
    async with serve(says("Plum."), says("Regret."), says("Again.")) as api, worker(store) as s:
        address = coder(s, options(tmp_path, api))
        await address.ask("One")
        await address.rewind((await address.ask("Two")).turn.id)
        assert (await address.ask("Three")).unwrap() == "Again."
        assert [message.text for message in await address.history()][2] == "Three"
    sent = json.dumps(api.requests[2].json)
    assert "Plum." in sent and "Regret." not in sent


async def test_each_address_has_its_own_session_until_it_is_reset(fake, store, tmp_path):
    settings = fake(*[ANSWERS] * 4)
    async with worker(store) as s:
        await coder(s, settings, resume="common").ask("One")
    async with worker(store) as s:
        address = coder(s, settings, resume="common")
        await address.ask("Two")
        await s.address("coder", "2").ask("Three")
        await address.reset()
        await address.ask("Four")
    branch = ["--resume=common", "--fork-session"]
    assert starts(tmp_path) == [branch, ["--resume=s-1"], branch, branch]


async def test_with_no_store_an_idle_address_holds_no_process(fake, tmp_path):
    async with Supervisor() as s:
        address = coder(
            s, fake(ANSWERS, [*OPENING, result(is_error=True, api_error_status=529), END])
        )
        await address.ask("One")
        with pytest.raises(ResultError) as caught:
            await address.ask("Two")
        assert running_in(tmp_path) == {}
    assert (caught.value.api_error_status, starts(tmp_path)) == (529, [[], ["--resume=s-1"]])


async def test_a_shutdown_in_mid_run_fails_the_turn_and_withdraws_its_question(fake, store):
    settings = fake(ASKS)
    async with worker(store) as s:
        await first(ApprovalRequested, handle := coder(s, settings, hooks=DEFER).send("Go"))
    async with worker(store) as s:
        address = coder(s, settings, hooks=DEFER)
        with pytest.raises(ProcessError, match="not run again"):
            await (await s.handle(handle.id)).result()
        assert await s.approvals() == []
        assert "outcome is unknown" in (await address.history())[-1].results[0].content


async def test_a_turn_whose_prompt_was_never_given_is_run(fake, store, tmp_path):
    settings = fake([GREETING[0], {"sleep": 100}], ANSWERS)
    async with worker(store) as s:
        await first(TurnStarted, handle := coder(s, settings).send("Go"))
        await until(lambda: (tmp_path / "script.started").exists() and starts(tmp_path))
    async with worker(store) as s:
        coder(s, settings)
        assert (await (await s.handle(handle.id)).result()).response == "Hi."


async def test_an_unchecked_answer_is_neither_stored_nor_asked_for_again(fake, store, tmp_path):
    settings, checking = fake([*OPENING, result(stop_reason="max_tokens"), END]), trio.Event()

    async def linger(context, response):
        checking.set()
        await trio.sleep_forever()

    async with worker(store) as s:
        handle = coder(s, settings, hooks=Hooks(check_output=linger)).send("Go")
        await checking.wait()
    async with worker(store) as s:
        coder(s, settings)
        with pytest.raises(ProcessError, match="not run again"):
            await (await s.handle(handle.id)).result()
    assert len(starts(tmp_path)) == 1
    assert not any(b"Hi." in path.read_bytes() for path in tmp_path.glob("agents.db*"))


async def test_an_interrupted_subagent_is_an_error_result_for_its_parent(fake, store, tmp_path):
    child = subagent(ClaudeCode(name="coder", **fake(ASKS)), description="Write code.")

    def reply(request):
        results = request.messages[-1].results
        return results[0].content if results else call("coder", task="Fix")

    def lead(id):
        return Agent(ScriptedModel(reply), tools=[child], hooks=DEFER)

    async with worker(store) as s:
        s.host("lead", lead)
        await first(ApprovalRequested, handle := s.address("lead", "1").send("Go"))
    async with worker(store) as s:
        s.host("lead", lead)
        assert "not run again" in (await (await s.handle(handle.id)).result()).response
        assert await s.approvals() == []
    assert len(starts(tmp_path)) == 1
