"""A program that is missing, misconfigured or misbehaving gives a result or a clear error."""

import copy
import json

import pytest
import trio

from retinue import (
    Agent,
    AgentAbortError,
    Budget,
    Hooks,
    Limits,
    ProcessError,
    ProviderTool,
    RetinueError,
    Supervisor,
    TextDelta,
    handoff,
)
from retinue.claude_code import ClaudeCode, program, query
from retinue.messages.history import checked
from tests.claude_code.scripts import (
    END,
    GREETING,
    OPENING,
    PROMPT,
    TURN,
    USAGE,
    exits,
    hears,
    result,
    writes,
)


async def ask(options, prompt="Hi", **more):
    with trio.fail_after(60):
        return await query(prompt, **options, **more)


async def test_a_missing_program_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for options in ({}, {"cli_path": tmp_path / "absent"}):
        with pytest.raises(ProcessError, match=r"npm install.*cli_path"):
            await ask(options)


async def test_a_missing_folder_is_named(fake, tmp_path):
    with pytest.raises(ProcessError, match=r"absent.*cwd"):
        await ask(fake() | {"cwd": tmp_path / "absent"})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"hooks": Hooks(before_request=print)}, "before_request"),
        ({"hooks": Hooks(before_tool=print)}, "builtin_tools"),
        ({"hooks": Hooks(after_tool=print), "builtin_tools": ["Read"]}, "builtin_tools"),
        ({"limits": Limits(max_steps=3)}, "max_turns"),
        ({"allowed_tools": "Bash"}, "allowed_tools"),
        ({"max_turns": 0}, "max_turns"),
        ({"env": {"PORT": 80}}, "env"),
        ({"model": "a\0b"}, "model"),
        ({"resume": " "}, "session_id"),
        ({"tools": [ProviderTool("code_execution", {})]}, "code_execution"),
        ({"tools": [handoff(Agent("chat:any", name="b"), description="B.")]}, "transfer_to_b"),
    ],
)
def test_an_option_that_cannot_work_is_refused(options, named):
    with pytest.raises(RetinueError, match=named) as caught:
        ClaudeCode(**options)
    assert caught.value.code == "INVALID_OPTIONS"


@pytest.mark.parametrize(
    "noise",
    [
        [{"raw": "Warning: \xff\xfe\n\n[1, 2]\nnull\n{oops\n"}],
        [writes("novelty", message=3), writes(["result"]), writes("system", subtype={})],
        [writes("control_request", request_id=5, request="?"), hears("control_response")],
        [{"raw": '{"type":"novelty","pad":"'}, {"raw": "x", "times": 50_000_000}, {"raw": '"}\n'}],
        [{"raw": "noise\n", "times": 10_000_000, "to": "stderr"}],
    ],
    ids=["not-json", "unknown-frames", "unknown-request", "50-MB-line", "stderr-flood"],
)
async def test_noise_does_not_spoil_the_answer(fake, noise):
    assert (await ask(fake([*OPENING, *noise, *TURN, END]))).response == "Hi."


def spoilt(value, junk):
    """Copies of `value`, each with `junk` in another place."""
    keys = range(len(value)) if isinstance(value, list) else value if type(value) is dict else ()
    for key in keys:
        for replacement in [junk, *spoilt(value[key], junk)]:
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed


@pytest.mark.parametrize("junk", [None, True, -1, 1e300, "?", [[]], {"a": {}}], ids=repr)
async def test_a_field_of_the_wrong_type_leaves_a_valid_history(fake, junk):
    turns = [
        [*TURN[:n], {"dir": "out", "frame": frame}, *TURN[n + 1 :]]
        for n, entry in enumerate(TURN)
        for frame in spoilt(entry["frame"], junk)
        if frame["type"] == "result" or entry is not TURN[-1]
    ]
    script = [*GREETING, *(entry for turn in turns for entry in PROMPT + turn), END]
    with trio.fail_after(60):
        async with Supervisor() as s:
            agent = s.spawn(ClaudeCode(**fake(script)))
            handles = [agent.send("Hi") for _ in turns]
    assert [handle.state for handle in handles].count("done") == len(turns) - (junk is True)
    assert checked(agent.messages) == agent.messages
    assert s.tree().children[0].restarts == 0


@pytest.mark.parametrize("line", ['{"type":"result",\n', '{"a":' + "[" * 9999 + "\n", '{"a' * 9000])
async def test_an_unreadable_frame_is_an_error(fake, line, monkeypatch):
    monkeypatch.setattr(program, "MAX_LINE_BYTES", 20_000)
    with pytest.raises(ProcessError, match="cannot be read"):
        await ask(fake([*OPENING, {"raw": line}, {"sleep": 100}]))


@pytest.mark.parametrize("point", range(len(OPENING + TURN)))
async def test_an_exit_at_any_point_raises_and_the_next_turn_resumes(fake, tmp_path, point):
    dying = [*(OPENING + TURN)[:point], exits(3, "out of luck\n")]
    with trio.fail_after(60):
        async with Supervisor() as s:
            agent = s.spawn(ClaudeCode(**fake(dying, [*OPENING, *TURN, END])))
            with pytest.raises(ProcessError, match=r"status 3.*out of luck") as caught:
                await agent.ask("x" * 1_000_000)  # more than a pipe holds
            assert (await agent.ask("Again")).response == "Hi."
    assert type(caught.value) is ProcessError
    assert checked(agent.messages) == agent.messages
    resumed = "--resume=s-1" in (tmp_path / "script.started").read_text()
    assert resumed == (point >= len(OPENING))


async def test_a_conversation_that_was_never_saved_starts_anew(fake):
    lost = result(is_error=True, startup_failure_reason="resume_target_not_found")
    scripts = [*OPENING, exits(9)], [lost, exits(1)], [*OPENING, *TURN, END]
    async with Supervisor() as s:
        agent = s.spawn(ClaudeCode(**fake(*scripts)))
        agent.send("One")
        assert (await agent.ask("Two")).response == "Hi."


async def test_a_branch_that_was_never_saved_starts_from_its_origin_again(fake, tmp_path):
    lost = result(is_error=True, startup_failure_reason="resume_target_not_found")
    settings = fake([*OPENING, exits(9)], [lost, exits(1)], [*OPENING, *TURN, END])
    async with Supervisor() as s:
        s.host("coder", lambda id: ClaudeCode(**settings, resume="origin"))
        s.address("coder", "1").send("One")
        assert (await s.address("coder", "1").ask("Two")).response == "Hi."
    assert (tmp_path / "script.started").read_text().endswith("--resume=origin --fork-session\n")


async def test_a_budget_stops_a_run_that_goes_on_after_an_answer(fake):
    answer = writes("assistant", message={"id": "m0", "content": [{"type": "text", "text": "So."}]})
    stop = [hears("control_request"), result(is_error=True), END]
    outcome = await ask(fake([*OPENING, answer, *TURN[:4], *stop]), budget=Budget(requests=2))
    assert outcome.stopped == "budget"


async def test_a_named_budget_counts_a_run_and_stops_the_next(fake):
    async with Supervisor(budget=Budget(usd=0.5, name="b")) as s:
        results = [
            await s.spawn(ClaudeCode(**fake([*OPENING, *TURN, END]))).ask("Hi") for _ in "12"
        ]
        assert [(each.stopped, each.usage.requests) for each in results] == [
            (None, 1),
            ("budget", 0),
        ]
        assert await s.spent("b") == results[0].usage


@pytest.mark.parametrize("limit", [{"requests": 1}, {"tool_calls": 0}])
async def test_a_named_budget_stops_a_run_after_its_step(fake, limit):
    script = [*OPENING, *TURN[:4], hears("control_request"), result(is_error=True), END]
    budget, options = Budget(**limit, name="b"), fake(script, script)
    assert (await ask(options, budget=budget)).stopped == "budget"
    async with Supervisor(budget=budget) as s:
        assert (await s.spawn(ClaudeCode(**options)).ask("Hi")).stopped == "budget"


async def test_an_abort_ends_a_program_that_ignores_interrupts_and_signals(fake):
    script = [{"deaf": True}, *OPENING, *TURN[:2], {"sleep": 100}]

    def clear(event):
        if isinstance(event, TextDelta):
            agent.clear()

    with trio.fail_after(60):
        async with Supervisor(on_event=clear) as s:
            agent = s.spawn(ClaudeCode(**fake(script)))
            with pytest.raises(AgentAbortError) as caught:
                await agent.ask("Hi")
    assert caught.value.partial.text == "Hi"


async def test_a_key_on_stderr_is_kept_out_of_the_error(fake):
    options = fake([exits(1, "bad key sk-ant-dummy")])
    options["env"]["ANTHROPIC_API_KEY"] = "sk-ant-dummy"
    with pytest.raises(ProcessError, match="bad key") as caught:
        await ask(options)
    assert "sk-ant-dummy" not in json.dumps(caught.value.to_dict()) + caught.value.stderr


async def test_a_secret_that_its_own_tool_prints_is_kept_out_of_the_history(fake):
    printed = {"tool_use_id": "t1", "content": "It is made-up-words."}
    options = fake(
        [*OPENING, *TURN[:4], writes("user", message={"content": [printed]}), result(), END]
    )
    options["env"]["DATABASE_URL"] = "postgres://shop:made-up-words@db/shop"
    async with Supervisor() as s:
        outcome = await s.spawn(ClaudeCode(**options)).ask("Hi")
    assert outcome.turn.messages[2].parts[0].content == "It is [redacted]."


async def test_cost_falls_back_on_the_running_total_across_processes(fake):
    scripts = [[*OPENING, result(total_cost_usd=usd), END] for usd in (0.5, 0.75)]
    async with Supervisor() as s:
        agent = s.spawn(ClaudeCode(**fake(*scripts), limits=Limits(output_retries=0)))
        results = [await agent.ask("One"), await agent.ask("Two", output=int)]
    assert [each.usage.usd for each in results] == [0.5, 0.25]


@pytest.mark.parametrize("number", [-1, 10**12 + 1, 1e308])
async def test_a_count_or_cost_that_cannot_be_true_is_none(fake, number):
    usage = {"input_tokens": number, "output_tokens": 1}
    answer = await ask(fake([*OPENING, result(usage=usage, total_cost_usd=number), END]))
    assert (answer.usage.total_tokens, answer.usage.usd or 0) == (1, 0)


@pytest.mark.parametrize(
    ("id", "kept"), [("a\0b", False), ("x" * 1001, False), ("x" * 1000, True)], ids=range(3)
)
async def test_a_session_id_is_kept_only_if_it_fits_a_command_line(fake, tmp_path, id, kept):
    dying = [*GREETING, hears("user"), writes("system", subtype="init", session_id=id), exits(1)]
    async with Supervisor() as s:
        agent = s.spawn(ClaudeCode(**fake(dying, [*OPENING, *TURN, END])))
        agent.send("One")
        assert (await agent.ask("Two")).response == "Hi."
    assert ("--resume" in (tmp_path / "script.started").read_text()) == kept


async def test_the_programs_own_subagent_is_counted_but_stays_out_of_the_history(fake):
    message = {"id": "m9", "content": [{"type": "text", "text": "private"}], "usage": USAGE}
    inner = writes("assistant", message=message, parent_tool_use_id="t1")
    answer = await ask(fake([*OPENING, *TURN[:4], inner, *TURN[4:], END]))
    assert "private" not in repr(answer.turn.messages)
    assert (answer.usage.requests, answer.usage.input_tokens) == (2, 14)
