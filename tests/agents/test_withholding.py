"""What `check_output` or `after_tool` has not let through is shown and kept nowhere."""

import json
from contextlib import asynccontextmanager
from typing import Literal

import msgspec
import pytest
import trio
from msgspec.structs import replace

from retinue import (
    Agent,
    Budget,
    Deny,
    Hooks,
    Limits,
    ModelFailure,
    RefusalFailure,
    ResultMessage,
    StepCompleted,
    Supervisor,
    TextDelta,
    Thinking,
    ThinkingDelta,
    ToolFatalError,
    ToolFinished,
    parallelize,
)
from retinue.claude_code import ClaudeCode
from retinue.models import Fallback, Model
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    City,
    InOrder,
    Stalling,
    aborted,
    assert_sound,
    batch,
    delegate,
    echo,
    lead_of,
    outcomes,
    roles,
    scripted,
)
from tests.agents.telemetry.conftest import spans  # noqa: F401
from tests.claude_code.conftest import fake  # noqa: F401
from tests.claude_code.scripts import END, OPENING, PROMPT, result, writes
from tests.durable.kit import events_of
from tests.durable.resuming.kit import CrashingSite, Site
from tests.serve.kit import serving

SECRET = "sesame-4711"
DRAFT = [Thinking(f"I could say {SECRET}."), f"It is {SECRET}."]
WITHHELD = "The call ran, but its result is withheld because it could not be checked."


def no_secrets(ctx, response):
    return Deny("it tells the password") if SECRET in str(response) else None


CHECKED = Hooks(check_output=no_secrets)


def shown(events, kind=TextDelta):
    return "".join(event.text for event in events if isinstance(event, kind))


def stored_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.glob("*.db*"))


@pytest.fixture
def traced(spans, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    return lambda: [span.to_json() for span in spans()]


@pytest.fixture(params=["crash", "shutdown"])
def site(request, tmp_path):
    if request.param == "crash":
        return CrashingSite(tmp_path)
    return Site(f"sqlite:///{tmp_path}/agents.db")


async def test_a_denied_answer_is_nowhere_and_an_allowed_one_is_shown(s, traced):
    model = ScriptedModel([DRAFT, [Thinking("Better not."), "I cannot ", "say."]])
    agent = s.spawn(Agent(model, hooks=CHECKED))
    events = await events_of(handle := agent.send("The password?"))
    outcome = await handle.result()
    assert outcome.response == shown(events) == "I cannot say."
    assert shown(events, ThinkingDelta) == "Better not."
    assert roles(agent.messages) == ["user", "assistant", "user", "assistant"]
    assert agent.messages[1].text == "[This answer was withheld.]"
    assert "it tells the password" in agent.messages[2].text
    assert sum(e.usage.requests for e in events if isinstance(e, StepCompleted)) == 2
    assert "I cannot " in repr(traced())
    assert SECRET not in repr((events, outcome, agent.messages, model.requests, traced()))


@pytest.mark.parametrize(
    ("reply", "options", "kind"),
    [
        (DRAFT, {}, "parse"),
        (DRAFT, {"budget": Budget(requests=1)}, "parse"),
        (City(SECRET, 1), {"output": City}, "parse"),
        (f'{{"name": "{SECRET}"}}', {"output": City}, "parse"),
        (DRAFT, {"output": City, "budget": Budget(requests=1)}, "parse"),
        (RefusalFailure(text=SECRET), {}, "refusal"),
    ],
)
async def test_a_failure_does_not_hold_what_was_not_allowed(s, traced, reply, options, kind):
    agent = s.spawn(Agent(ScriptedModel(lambda _: reply), hooks=CHECKED))
    events = await events_of(handle := agent.send("go", **options))
    outcome = await handle.result()
    assert outcome.error.kind == kind
    assert SECRET not in repr((events, outcome, agent.messages, traced()))
    assert_sound(agent.messages)


class Door(msgspec.Struct, forbid_unknown_fields=True):
    side: Literal["front", "back"] = "front"
    code: int | str = 0

    def __post_init__(self):
        raise ValueError(f"The code {self.code} opens no {self.side} door")


@pytest.mark.parametrize(
    ("output", "answer", "cause"),
    [
        (Door, {"side": SECRET}, "Invalid enum value '…' - at `$.side`"),
        (Door, {"side": f"é\n{SECRET}"}, "Invalid enum value '…' - at `$.side`"),
        (Door, {SECRET: 1}, "Object contains unknown field `…`"),
        (Door, {"side": "back", "code": SECRET}, "The code … opens no back door"),
        (Door, {"code": 47114711}, "The code … opens no front door"),
        ({"type": "object", "additionalProperties": False}, {SECRET: 1}, "('…' was unexpected)"),
    ],
)
async def test_a_validator_does_not_quote_an_unchecked_answer(s, output, answer, cause):
    agent = s.spawn(Agent(ScriptedModel(lambda _: json.dumps(answer)), hooks=CHECKED))
    outcome = await agent.ask("go", output=output)
    assert cause in outcome.error.cause and cause in agent.messages[2].text
    assert "4711" not in repr((outcome.error, agent.messages))


async def test_the_hook_sees_each_answer_once_and_the_caller_gets_what_it_saw(s):
    seen = []
    agent = scripted(City("Oslo", 7), hooks=Hooks(check_output=lambda _, city: seen.append(city)))
    response = (await s.spawn(agent).ask("go", output=City)).response
    assert [city is response for city in seen] == [True]


@pytest.mark.parametrize("max_steps", [1, 2])
async def test_text_beside_calls_is_shown_and_never_becomes_the_answer(s, max_steps):
    steps = ["Let me look. ", call(echo)], "Done."
    agent = scripted(*steps, tools=[echo], hooks=CHECKED, limits=Limits(max_steps=max_steps))
    events = await events_of(handle := s.spawn(agent).send("go"))
    response = "Done." if max_steps == 2 else ""
    assert (await handle.result()).response == response
    assert shown(events) == f"Let me look. {response}"


@pytest.mark.parametrize("how", ["cancel", "interrupt"])
@pytest.mark.parametrize("during", ["request", "hook"])
async def test_an_answer_that_is_cut_short_is_not_kept(s, autojump_clock, during, how):
    first = Stalling(SECRET) if during == "request" else ScriptedModel([DRAFT])
    hooks = Hooks(check_output=lambda *_: trio.sleep(2))
    agent = s.spawn(Agent(InOrder(first, ScriptedModel(["Fine."])), hooks=hooks))
    handle = agent.send("go")
    await trio.sleep(1)
    if how == "cancel":
        handle.cancel()
        outcome = vars(await aborted(handle))
    else:
        outcome = await agent.steer("no", interrupt=True).result()
        assert [message.text for message in agent.messages] == ["go", "no", "Fine."]
    assert SECRET not in repr((await events_of(handle), outcome, agent.messages))


async def test_an_answer_that_a_steer_overtakes_is_checked_all_the_same(s):
    def reply(request):
        if len(request.messages) > 1:
            return "Fine."
        agent.steer("and more")
        return DRAFT

    agent = s.spawn(Agent(ScriptedModel(reply), hooks=CHECKED))
    events = await events_of(handle := agent.send("go"))
    assert (await handle.result()).response == "Fine."
    assert SECRET not in repr((events, agent.messages))


@pytest.mark.parametrize("hook", [lambda *_: 1 / 0, lambda *_: False])
async def test_a_check_that_breaks_allows_nothing(s, hook):
    agent = s.spawn(scripted(DRAFT, hooks=Hooks(check_output=hook)))
    events = await events_of(handle := agent.send("go"))
    assert handle.state == "failed"
    assert SECRET not in repr((events, agent.messages))


async def test_a_fallback_streams_nothing_unchecked(s):
    class Failing(Model):
        async def respond(self, request, stream):
            stream.text(SECRET)
            return ModelFailure("Overloaded.", status=529)

    agent = s.spawn(Agent(Fallback(Failing(), ScriptedModel([DRAFT, "No."])), hooks=CHECKED))
    assert shown(await events_of(agent.send("go"))) == "No."


async def test_neither_a_parent_nor_the_store_nor_a_chat_gets_denied_text(tmp_path):
    child = Agent(ScriptedModel([DRAFT, "Ask the desk."]), name="child", hooks=CHECKED)
    steps = [call("child", task="go"), DRAFT, "I cannot say."]
    tools = [delegate(child)]
    events, message = [], {"id": "m", "role": "user", "content": "The password?"}
    async with Supervisor(store=f"sqlite:///{tmp_path}/a.db", on_event=events.append) as s:
        s.host("lead", lambda id: Agent(ScriptedModel(steps), tools=tools, hooks=CHECKED))
        async with serving(s) as client:
            run = {"threadId": "t", "runId": "r", "messages": [message]}
            chat = (await client.post("/ag-ui/lead", json=run)).text
        for seen in chat, repr(events), repr(stored_bytes(tmp_path)):
            assert "Ask the desk." in seen and "I cannot say." in seen and SECRET not in seen


async def test_a_worker_that_ends_during_the_check_has_stored_nothing(site, tmp_path):
    checking = trio.Event()

    async def linger(ctx, response):
        await trio.sleep(0.05)  # Whatever is on its way to the store gets there.
        checking.set()
        await trio.sleep_forever()

    first = scripted(DRAFT, hooks=Hooks(check_output=linger))
    handle_id = await site.begin(first, lambda _: checking.wait())
    assert (await site.finish(scripted("No.", hooks=CHECKED), handle_id)).response == "No."
    assert SECRET.encode() not in stored_bytes(tmp_path)


async def test_a_denial_on_record_binds_a_worker_with_no_hook(site):
    denied = trio.Event()

    class Lingering(Agent):
        """It is slow to stop, so its parent never hears how its turn ended."""

        @asynccontextmanager
        async def lifespan(self):
            yield
            with trio.CancelScope(shield=True):
                await trio.sleep(0.05)
                denied.set()
                await trio.sleep(0.3)

    limits = Limits(output_retries=0)
    child = Lingering(ScriptedModel([DRAFT]), name="child", hooks=CHECKED, limits=limits)
    handle_id = await site.begin(lead_of(child), lambda _: denied.wait())
    later = lead_of(scripted("unasked", name="child", limits=limits))
    [(text, failed)] = outcomes((await site.finish(later, handle_id)).turn.messages)
    assert failed and "parse failure" in text


def claude_says(text, **more):
    return [
        writes("stream_event", event={"type": "message_start", "message": {"id": text}}),
        writes("stream_event", event={"delta": {"thinking": text}}),
        writes("stream_event", event={"delta": {"text": text}}),
        writes("stream_event", event={"type": "message_delta", "delta": {"stop_reason": "end"}}),
        writes("stream_event", event={"type": "message_stop"}),
        result(result=text, **more),
    ]


def claude_hands_in(name):
    city = {"name": name, "population": 1}
    use = {"type": "tool_use", "id": "t1", "name": "StructuredOutput", "input": city}
    return [
        writes("assistant", message={"id": name, "content": [{"type": "text", "text": name}, use]}),
        writes("user", message={"content": [{"tool_use_id": "t1", "content": "Provided."}]}),
        result(result=json.dumps(city), structured_output=city),
    ]


@pytest.mark.parametrize(
    ("answer", "output", "response"),
    [(claude_says, None, "Oslo"), (claude_hands_in, City, City("Oslo", 1))],
)
async def test_claude_code_keeps_no_denied_answer(fake, answer, output, response):  # noqa: F811
    script = [*OPENING, *answer(SECRET), *PROMPT, *answer("Oslo"), END]
    async with Supervisor() as s:
        agent = s.spawn(ClaudeCode(**fake(script), hooks=CHECKED))
        events = await events_of(handle := agent.send("go", output=output))
    outcome = await handle.result()
    assert outcome.response == response and shown(events).count("Oslo") == 1
    denied, allowed = [event.result for event in events if isinstance(event, ResultMessage)]
    assert denied is None and "Oslo" in allowed
    assert SECRET not in repr((events, outcome, agent.messages))
    assert_sound(agent.messages)


async def test_claude_code_has_no_partial_answer(fake):  # noqa: F811
    script = [*OPENING, *claude_says(SECRET)[:3], writes("system", subtype="api_retry")]
    script += [{"dir": "in", "frame": {"type": "control_request"}}, result(result=SECRET), END]
    async with Supervisor() as s:
        handle = s.spawn(ClaudeCode(**fake(script), hooks=CHECKED)).send("go")
        async for event in handle.events():
            if hasattr(event, "failure"):
                handle.cancel()
        assert SECRET not in repr((vars(await aborted(handle)), await events_of(handle)))


async def card() -> str:
    return SECRET


def fatal(*_):
    raise ToolFatalError("The vault is down.")


@pytest.mark.parametrize("step", [call(card), [call(card)] * 2, batch("card", {}, {})])
@pytest.mark.parametrize("how", ["raises", "wrong type", "fatal", "cancel", "interrupt"])
async def test_a_result_that_the_hook_did_not_pass_is_withheld(
    s, autojump_clock, traced, how, step
):
    hooks = {"raises": lambda *_: 1 / 0, "wrong type": lambda *_: "****", "fatal": fatal}
    hook = hooks.get(how, lambda *_: trio.sleep(2))
    model = ScriptedModel([step, "done"])
    agent = s.spawn(Agent(model, tools=[card, parallelize(card)], hooks=Hooks(after_tool=hook)))
    handle = agent.send("go")
    await trio.sleep(1)
    if how == "cancel":
        handle.cancel()
    elif how == "interrupt":
        agent.steer("no", interrupt=True)
    events = await events_of(handle)
    assert handle.state == {"cancel": "aborted", "interrupt": "done"}.get(how, "failed")
    assert any(WITHHELD in text for text, _ in outcomes(agent.messages))
    assert any(e.result.content == WITHHELD for e in events if isinstance(e, ToolFinished))
    assert SECRET not in repr((events, agent.messages, traced()))
    assert_sound(agent.messages)


async def test_a_span_has_the_result_as_the_hook_left_it(s, traced):
    hooks = Hooks(after_tool=lambda ctx, call, result: replace(result, content="****"))
    await s.spawn(scripted(call(card), "done", tools=[card], hooks=hooks)).ask("go")
    assert "****" in traced()[1] and SECRET not in repr(traced())


@pytest.mark.parametrize("step", [call("pay"), batch("pay", {})])
@pytest.mark.parametrize("source", ["tool", "hook"])
async def test_a_fatal_errors_text_is_for_the_caller_alone(s, traced, source, step):
    async def pay() -> str:
        if source == "tool":
            raise ToolFatalError(f"The card {SECRET} is frozen.")
        return SECRET

    def hook(ctx, call, result):
        raise ToolFatalError(f"Cannot mask {result.content}.")

    agent = s.spawn(scripted(step, tools=[pay, parallelize(pay)], hooks=Hooks(after_tool=hook)))
    events = await events_of(handle := agent.send("go"))
    with pytest.raises(ToolFatalError, match=SECRET) as caught:
        await handle.result()
    assert SECRET not in repr((events, agent.messages, caught.value.messages, traced()))


async def test_a_worker_that_ends_in_the_hook_has_recorded_that_the_call_ran(site, tmp_path):
    ran, masking = [], trio.Event()

    async def pay() -> str:
        ran.append(True)
        return SECRET

    async def linger(*_):
        await trio.sleep(0.05)
        masking.set()
        await trio.sleep_forever()

    agent = scripted(call(pay), "done", tools=[pay], hooks=Hooks(after_tool=linger))
    outcome = await site.finish(agent, await site.begin(agent, lambda _: masking.wait()))
    assert (ran, outcomes(outcome.turn.messages)) == ([True], [(WITHHELD, True)])
    assert SECRET.encode() not in stored_bytes(tmp_path)
