"""Results from outside, edited and timed approvals, for spawned and hosted agents alike."""

from datetime import UTC, datetime, timedelta

import anyio
import pytest
from msgspec.structs import replace

from retinue import (
    Agent,
    AgentAbortError,
    Allow,
    ApprovalDecided,
    ApprovalRequested,
    Deny,
    File,
    Hooks,
    Later,
    Limits,
    Supervisor,
    ToolContext,
    ToolWaiting,
    ask_user,
    generate,
    parallelize,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import City, assert_sound, delegate, scripted
from tests.durable.kit import events_of, first, raises_code

WEEK = 7 * 86400
DEFER = Hooks(approve="defer")


@pytest.fixture
async def s():
    async with Supervisor(drain_timeout=0) as supervisor:
        yield supervisor


@pytest.fixture(params=["spawned", "hosted"])
def start(request, s):
    def start(agent):
        if request.param == "spawned":
            return s.spawn(agent).send("go")
        s.host(agent.name, lambda id: agent)
        return s.address(agent.name, "1").send("go")

    return start


def deferring(**options):
    async def sign(document: str = "lease") -> Later:
        return Later({"document": document}, **options)

    return sign


async def contents(handle):
    turn = (await handle.result()).turn
    assert_sound(turn.messages)
    return [result.content for message in turn.messages for result in message.results]


async def test_a_result_passes_the_hook_with_its_files(s, autojump_clock, start):
    def mask(ctx, call, result):
        return replace(result, content=result.content.replace("4111", "****"))

    agent = scripted(call("sign"), "ok", tools=[deferring()], hooks=Hooks(after_tool=mask))
    waiting = await first(ToolWaiting, handle := start(agent))
    pdf = File(b"%PDF", "application/pdf", "signed.pdf")
    assert await s.resolve(waiting.call_id, {"card": "4111", "copy": pdf})
    [result] = (await handle.result()).turn.messages[2].results
    assert (result.content, result.files) == (
        '{"card":"****","copy":"[Attached: signed.pdf]"}',
        (pdf,),
    )


@pytest.mark.parametrize(("timeout", "seconds"), [(timedelta(days=7), WEEK), (-0.5, 0)])
async def test_a_timeout_may_be_the_time_left_until_a_date(autojump_clock, start, timeout, seconds):
    handle = start(scripted(call("sign"), "ok", tools=[deferring(timeout=timeout)]))
    assert await contents(handle) == [f"The call ran, but no result came within {seconds} seconds."]


async def test_the_class_in_place_of_a_later_is_named(start):
    async def sign():
        return Later

    [said] = await contents(start(scripted(call("sign"), "ok", tools=[sign])))
    assert said.startswith("The call ran") and "the class Later" in said


async def test_slips_of_a_newcomer_are_told_the_way_out(s):
    with raises_code("INVALID_OPTIONS", r"Call it: tools=\[ask_user\("):
        scripted(tools=[ask_user])
    with raises_code("INVALID_OPTIONS", "total_seconds"):
        ask_user(timeout=timedelta(hours=1))
    with pytest.raises(TypeError, match=r"Only send\(\) to an address takes 'delay'"):
        s.spawn(scripted()).send("go", delay=1)


async def test_a_week_passes_before_the_deadline_and_no_less(s, autojump_clock, start):
    handle = start(scripted(call("sign"), "ok", tools=[deferring(timeout=WEEK)]))
    waiting = (await first(ToolWaiting, handle)).call
    began = anyio.current_time()
    assert waiting.deadline - waiting.since == timedelta(days=7)
    assert await contents(handle) == ["The call ran, but no result came within 604800 seconds."]
    assert WEEK <= anyio.current_time() - began < WEEK + 1
    assert not await s.resolve(waiting.call_id, "late")


@pytest.mark.parametrize(
    ("value", "options", "cause"),
    [
        (object(), {}, "type object cannot be written as JSON"),
        ("x" * 101, {}, "101 characters, and this agent's max_result_chars is 100"),
        (File(bytes(33 * 2**20), "application/pdf"), {}, "may have 32 MiB"),
        ({"name": "Oslo"}, {}, "population"),
        ('{"name":"Oslo","population":1}', {}, "object"),
        (None, {"error": "x" * 101}, "101 characters"),
        ({}, {"error": "no"}, "not both"),
        (None, {"error": 404}, "text or an exception"),
    ],
    ids=lambda each: type(each).__name__,
)
async def test_a_wrong_result_is_refused_and_the_call_waits_on(
    s, autojump_clock, start, value, options, cause
):
    limits = Limits(max_result_chars=100)
    handle = start(scripted(call("sign"), "ok", tools=[deferring(output=City)], limits=limits))
    waiting = await first(ToolWaiting, handle)
    with raises_code("INVALID_RESULT", cause):
        await s.resolve(waiting.call_id, value, **options)
    assert await s.waiting() == [waiting.call]
    assert await s.resolve(waiting.call_id, City("Oslo", 1))
    assert await contents(handle) == ['{"name":"Oslo","population":1}']


@pytest.mark.parametrize("early", ["yes", 7])
async def test_a_result_that_overtakes_its_tool_is_kept_if_it_fits(s, autojump_clock, start, early):
    async def sign(ctx: ToolContext) -> Later:
        assert [await s.resolve(ctx.call_id, each) for each in (early, "second")] == [True, False]
        return Later(output=str)

    child = scripted(call("sign"), "ok", name="child", tools=[sign])
    handle = start(scripted(call("child", task="go"), "ok", tools=[delegate(child)]))
    waiting = await first(ToolWaiting, handle)
    await anyio.sleep(1)
    assert await s.resolve(waiting.call_id, "yes") == (early == 7)
    results = [event.result for event in await events_of(handle) if hasattr(event, "result")]
    assert [result.content for result in results] == ["yes", "ok"]


async def test_only_a_call_that_could_wait_takes_a_result(s, autojump_clock, start):
    child = scripted([call("sign"), call("pay")], "ok", name="child", tools=[deferring(), pay])
    handle = start(scripted(call("child", task="go"), "ok", tools=[delegate(child)], hooks=DEFER))
    waiting, asked = await first(ToolWaiting, handle), await first(ApprovalRequested, handle)
    for id in ("", "nobody.1.1", handle.id, waiting.parent_call_id, asked.request.id, "\0.1.1"):
        assert not await s.resolve(id, "x")
    assert not await s.decide(waiting.call_id, True)
    assert (len(await s.waiting()), len(await s.approvals())) == (1, 1)


async def test_each_item_of_a_batch_waits_by_itself(s, autojump_clock, start):
    batch = parallelize(deferring(), max_concurrency=2)
    items = [{"document": name} for name in "abc"]
    handle = start(scripted(call("sign_batch", items=items), "ok", tools=[batch]))
    async for event in handle.events():
        if isinstance(event, ToolWaiting):
            await s.resolve(event.call_id, event.info["document"].upper())
    assert await contents(handle) == [
        '[{"ok":true,"result":"A"},{"ok":true,"result":"B"},{"ok":true,"result":"C"}]'
    ]


async def test_a_result_that_won_stands_though_an_abort_follows_at_once(s, autojump_clock, start):
    handle = start(scripted(call("sign"), "ok", tools=[deferring()]))
    assert await s.resolve((await first(ToolWaiting, handle)).call_id, "signed")
    handle.cancel()
    try:
        turn = (await handle.result()).turn
    except AgentAbortError as error:
        turn = error.turn
    assert turn.messages[2].results[0].content == "signed"


async def test_the_user_answers_in_words(s, autojump_clock, start):
    asks = call("ask_user", question="Which?", choices=["a", "b"])
    handle = start(scripted(asks, "ok", tools=[ask_user()]))
    waiting = (await first(ToolWaiting, handle)).call
    assert (waiting.info, waiting.resolver) == (
        {"question": "Which?", "choices": ["a", "b"]},
        "user",
    )
    with raises_code("INVALID_RESULT", "string"):
        await s.resolve(waiting.call_id, 1)
    assert await s.resolve(waiting.call_id, "neither")
    assert await contents(handle) == ["neither"]


async def test_leaving_aborts_a_wait_that_nothing_would_keep():
    async with Supervisor() as s:
        handle = s.spawn(scripted(call("sign"), "ok", tools=[deferring()])).send("go")
    with pytest.raises(AgentAbortError, match="shut down"):
        await handle.result()


async def test_nobody_can_answer_under_generate():
    model = ScriptedModel([call("ask_user", question="Which?"), "ok"])
    [result] = (await generate(model, "go", tools=[ask_user()])).turn.messages[2].results
    assert result.is_error and "Supervisor" in result.content


async def test_filters_and_pages_span_spawned_and_hosted_calls(s, autojump_clock):
    asks = [call("sign"), call("ask_user", question="Which?")]
    make = lambda id: scripted(asks, "ok", name=id, tools=[deferring(), ask_user()])  # noqa: E731
    s.host("a", make)
    s.host("b", make)
    for target in (
        s.address("a", "1"),
        s.spawn(make("x")),
        s.address("b", "1"),
        s.address("a", "2"),
    ):
        target.send("go")
        await anyio.sleep(1)
    every = await s.waiting()
    assert [each.path[0] for each in every[::2]] == ["a/1", "x", "b/1", "a/2"]
    assert await s.waiting("a") == every[:2] + every[6:]
    assert await s.waiting("a", "2", tool="sign") == [e for e in every[6:] if e.tool == "sign"]
    assert await s.waiting(tool="sign") == [each for each in every if each.tool == "sign"]
    assert await s.resolve(every[0].call_id, "gone")
    assert await s.waiting(limit=4, after=every[0]) == every[1:5]
    with raises_code("INVALID_OPTIONS", "kind"):
        await s.waiting(id="1")
    with raises_code("INVALID_OPTIONS", "last entry"):
        await s.approvals(after=every[0])


# Approvals


@tool(approval=True, approval_timeout=WEEK)
async def pay(dollars: int = 90, account: str = "") -> str:
    return f"{dollars} from {account}"


def pin_account(ctx, asked):
    if asked.arguments.get("dollars") == 1000:
        return Deny("Too much.")
    return replace(asked, arguments={**asked.arguments, "account": "ours"})


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ({"dollars": 90, "account": "ours"}, "90 from ours"),
        ({"dollars": 5, "account": "ours"}, '5 from ours\n[{}set {{"dollars":5}}.]'),
        (
            {"account": "theirs"},
            '90 from ours\n[{}set {{"account":"theirs"}} and removed ["dollars"].]',
        ),
        ({"dollars": 1000}, "The call was denied: Too much."),
        (
            {"dollars": "all", "account": "ours"},
            'Invalid arguments: Expected `int`, got `str` - at `$.dollars`\n'
            '[{}set {{"dollars":"all"}}.]',
        ),
    ],
)  # fmt: skip
async def test_edited_arguments_are_checked_and_the_model_is_told(
    s, autojump_clock, start, arguments, told
):
    hooks = Hooks(approve="defer", before_tool=pin_account)
    handle = start(scripted(call("pay", dollars=90), "ok", tools=[pay], hooks=hooks))
    request, before = (await first(ApprovalRequested, handle)).request, datetime.now(UTC)
    with raises_code("INVALID_OPTIONS", "Allow"):
        await s.decide(request.id, Allow([5]))
    assert await s.decide(request.id, Allow(arguments), by="the manager")
    assert await contents(handle) == [told.format("The approver changed the arguments: ")]
    decided = await first(ApprovalDecided, handle)
    assert (decided.decision, decided.by) == (Allow(arguments), "the manager")
    assert before <= decided.at <= datetime.now(UTC)


async def never(request):
    await anyio.sleep_forever()


@pytest.mark.parametrize("approve", ["defer", never])
async def test_an_approval_that_nobody_decides_is_denied(s, autojump_clock, start, approve):
    began = anyio.current_time()
    handle = start(scripted(call("pay"), "ok", tools=[pay], hooks=Hooks(approve=approve)))
    assert await contents(handle) == ["The call was denied: nobody decided within 604800 seconds."]
    assert WEEK <= anyio.current_time() - began < WEEK + 1
    if approve == "defer":
        decided = await first(ApprovalDecided, handle)
        assert (decided.allowed, decided.by) == (False, None)
        assert not await s.decide(decided.request.id, True)


async def test_an_approver_function_may_edit():
    hooks = Hooks(approve=lambda request: Allow({"dollars": 1}))
    async with Supervisor() as s:
        handle = s.spawn(Agent(ScriptedModel([call("pay"), "ok"]), tools=[pay], hooks=hooks)).send(
            "go"
        )
    assert (await contents(handle))[0].startswith("1 from")
