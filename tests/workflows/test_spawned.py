"""What each action does, in memory and on a virtual clock."""

import threading
import uuid
from datetime import UTC, datetime

import anyio
import msgspec
import pydantic
import pytest

from retinue import (
    ActionError,
    ActionFinished,
    ActionRetried,
    ActionStarted,
    Agent,
    AgentAbortError,
    Budget,
    File,
    Flow,
    Hooks,
    ModelFailure,
    SignalSkipped,
    Supervisor,
    ToolContext,
    ToolFatalError,
    Workflow,
    peer,
    subagent,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.durable.kit import events_of, until
from tests.support.hosts import on_both_hosts
from tests.workflows.kit import DAY, Claim, Receipt, Shop, Verdict, run_once, started, states


def either(s, workflow, is_hosted):
    if not is_hosted:
        return s.spawn(workflow)
    s.host("flow", lambda id: workflow)
    return s.address("flow", "1")


spawned_and_hosted = pytest.mark.parametrize("is_hosted", [False, True], ids=["spawned", "hosted"])


@spawned_and_hosted
async def test_a_week_of_waits_and_timers_passes_at_once(autojump_clock, is_hosted):
    shop, began = Shop(), anyio.current_time()

    async def refund(flow: Flow, claim: Claim) -> Receipt:
        with pytest.raises(TimeoutError, match="'manager'"):
            await flow.wait("manager", bool, timeout=3 * DAY)
        dollars = await flow.wait("director", int, signal="amount", timeout=3 * DAY)
        await flow.sleep("cool off", 3 * DAY)
        return await flow.run("pay", shop.pay, claim.order, dollars)

    async with Supervisor() as s:
        handle = (workflow := either(s, Workflow(refund), is_hosted)).send(Claim(7))
        await anyio.sleep(4 * DAY)
        assert await states(handle) == {"manager": "failed", "director": "waiting"}
        assert await workflow.signal("amount", 5)
        assert (await handle.result()).unwrap() == Receipt(7, 5)
        assert not await workflow.signal("amount", 5)
    assert anyio.current_time() - began == pytest.approx(7 * DAY, abs=60)


@spawned_and_hosted
async def test_signals_are_taken_in_order_once_for_each_key_and_by_one_run(
    autojump_clock, is_hosted
):
    async def collect(flow) -> list[int]:
        return [await flow.wait(f"vote {n}", int, signal="vote", timeout=DAY) for n in range(2)]

    async with Supervisor() as s:
        workflow = either(s, Workflow(collect), is_hosted)
        first, second = workflow.send(None), workflow.send(None)
        for value, key in [(1, "a"), (9, "a"), ("2", None), (3, None), (4, None)]:
            assert await workflow.signal("vote", value, key=key)
        assert (await first.result()).unwrap() == [1, 3]
        [skipped] = [e for e in await events_of(first) if isinstance(e, SignalSkipped)]
        assert (skipped.action, skipped.signal, "int" in skipped.cause) == ("vote 1", "vote", True)
        with pytest.raises(Exception, match="did not come in time"):
            await second.result()


@spawned_and_hosted
@on_both_hosts
async def test_retries_back_off(autojump_clock, is_hosted):
    times = []

    async def flaky() -> str:
        times.append(anyio.current_time())
        if len(times) < 4:
            raise OSError
        return "sent"

    async def mail(flow):
        return await flow.run("mail", flaky, idempotent=True, retries=3)

    async with Supervisor() as s:
        handle = either(s, Workflow(mail), is_hosted).send(None)
        assert (await handle.result()).unwrap() == "sent"
        [action] = await handle.actions()
        kinds = [type(e) for e in await events_of(handle) if hasattr(e, "action")]
    assert (action.attempts, action.error, action.result) == (4, None, "sent")
    assert kinds == [ActionStarted, *[ActionRetried] * 6, ActionFinished]
    for n in range(3):
        assert 0.74 * 2**n <= times[n + 1] - times[n] <= 1.01 * 2**n


@pytest.mark.parametrize(
    ("idempotent", "code"), [(True, "ACTION_FAILED"), (False, "OUTCOME_UNKNOWN")]
)
@on_both_hosts
async def test_a_timeout_says_whether_the_effect_is_in_doubt(autojump_clock, idempotent, code):
    with pytest.raises(ActionError) as caught:
        await run_once(lambda flow: flow.run("a", Shop().hang, idempotent=idempotent, timeout=5))
    assert (caught.value.code, caught.value.error_type) == (code, "TimeoutError")


@spawned_and_hosted
@on_both_hosts
async def test_a_wait_that_nobody_answers_fails_its_run_and_is_no_crash(
    autojump_clock, caplog, is_hosted
):
    async def ask(flow):
        await flow.wait("manager", bool, timeout=0.1)

    async with Supervisor() as s:
        workflow = either(s, Workflow(ask), is_hosted)
        for _ in range(5):  # As crashes, these would pass the limit on restarts.
            with pytest.raises(ActionError, match="did not come in time") as caught:
                await workflow.ask(None)
            assert (caught.value.action, caught.value.error_type) == ("manager", "TimeoutError")
    assert caplog.records == []


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field("nobody", alias="fullName")


@on_both_hosts
async def test_results_pass_through_their_stored_form():
    shared = [1]

    def pair() -> tuple[int, int]:
        return [1, 2]

    def customer() -> Customer:
        return Customer(fullName="A")

    async def read(flow):
        assert await flow.run("annotated", pair) == (1, 2)
        assert await flow.run("plain", lambda: (1, {2: 3})) == [1, {"2": 3}]
        assert await flow.run("copied", lambda: shared) is not shared
        assert (await flow.run("alias", customer)).full_name == "A"
        assert type(await flow.run("now", datetime.now, UTC)) is datetime
        assert type(await flow.run("id", uuid.uuid4)) is uuid.UUID
        assert await flow.run("hidden", lambda: Shop().pay(1, 2)) == Receipt(1, 2)
        assert await flow.run("list", lambda: [Claim(1)]) == [Claim(1)]
        return await flow.run("thread", threading.get_ident)

    assert await run_once(read) != threading.get_ident()


class Scan(msgspec.Struct):
    title: str
    pages: list[File]


PAGES = [File(b"1", "image/png"), File(b"2", "image/png")]


@spawned_and_hosted
@pytest.mark.parametrize(
    ("kind", "sent", "given"),
    [
        (str, "7", "7"),
        (str | int, "7", "7"),
        (str | int, 7, 7),
        (int, "7", 7),
        (Claim, '{"order": 7}', Claim(7)),
        (Claim, {"order": 7}, Claim(7)),
        (Claim | None, None, None),
        (list[str], ["a"], ["a"]),
        (File, PAGES[0], PAGES[0]),
        (list[File], PAGES[:1], PAGES[:1]),
        (list[File], PAGES, PAGES),
        (Scan, Scan("a", PAGES), Scan("a", PAGES)),
        (Customer, Customer(fullName="A"), Customer(fullName="A")),
    ],
)
async def test_the_input_comes_as_its_annotation_says(is_hosted, kind, sent, given):
    async def echo(flow, input: kind) -> kind:
        return input

    async with Supervisor() as s:
        assert (await either(s, Workflow(echo), is_hosted).ask(sent)).unwrap() == given


@on_both_hosts
async def test_a_map_keeps_its_order_its_width_and_its_names(autojump_clock):
    ids, began = set(), anyio.current_time()

    async def one(flow, claim):
        ids.add(flow.id)
        await flow.sleep("rest", 10 - claim.order % 2)
        return claim.order

    async with Supervisor() as s:
        claims = map(Claim, range(6))
        handle = s.spawn(Workflow(lambda f: f.map("all", one, claims, concurrency=2))).send(None)
        assert (await handle.result()).unwrap() == list(range(6))
        assert set(await states(handle)) == {"all", *(f"all/{n}/rest" for n in range(6))}
    assert (len(ids), round(anyio.current_time() - began)) == (6, 29)


@on_both_hosts
async def test_a_map_that_fails_lets_its_payments_end_and_starts_no_more(autojump_clock):
    async def pay(n):
        await anyio.sleep(1 + n)
        if n == 0:
            raise KeyError(n)

    async def one(flow, n):
        await flow.run("pay", pay, n)
        await flow.run("mail", pay, 1)

    async with Supervisor() as s:
        handle = s.spawn(Workflow(lambda f: f.map("m", one, range(4), concurrency=2))).send(None)
        with pytest.raises(ActionError, match="'m/0/pay'"):
            await handle.result()
        assert await states(handle) == {"m": "failed", "m/0/pay": "failed", "m/1/pay": "done"}


@spawned_and_hosted
@on_both_hosts
async def test_an_agent_inherits_from_the_run_and_counts_for_it(is_hosted):
    seen = []

    @tool(approval=True)
    async def look(ctx: ToolContext) -> str:
        seen.append((ctx.deps, ctx.context))
        return "ok"

    model = ScriptedModel(lambda r: Verdict(5) if r.messages[-1].results else call(look))
    reviewer = Agent(model, tools=[look], output=Verdict)

    async def review(flow):
        assert (flow.deps, flow.context) == ("pool", {"tenant": 1})
        assert (await flow.ask("first", reviewer, "Go.")).unwrap() == Verdict(5)
        return (await flow.ask("second", reviewer, "Go.")).error.stopped

    hooks = Hooks(approve=lambda request: True)
    workflow = Workflow(review, deps="pool", budget=Budget(requests=2), hooks=hooks)
    async with Supervisor() as s:
        result = await either(s, workflow, is_hosted).ask(None, context={"tenant": 1})
    assert (result.unwrap(), result.stopped, result.usage.requests) == ("budget", "budget", 2)
    assert (seen, reviewer.messages) == ([("pool", {"tenant": 1})], ())


async def test_a_failure_of_the_model_is_an_err_and_a_fatal_error_ends_the_run():
    async def halt() -> None:
        raise ToolFatalError("Stop.")

    async def ask(flow):
        down = await flow.ask("down", Agent(ScriptedModel([ModelFailure("Down.")])), "Go.")
        assert down.error.message == "Down."
        with pytest.raises(ActionError):
            await flow.ask("fatal", Agent(ScriptedModel([call(halt)]), tools=[halt]), "Go.")

    with pytest.raises(ToolFatalError, match=r"Stop\."):
        await run_once(ask)


async def test_a_run_that_asks_its_own_address_is_told_of_the_deadlock():
    async with Supervisor() as s:
        address = s.address("loop", "1")
        s.host("loop", lambda id: Workflow(lambda flow: flow.ask("self", address, None)))
        with pytest.raises(ActionError) as caught:
            await address.ask(None)
    assert (caught.value.error_type, caught.value.cause.cycle) == ("DeadlockError", ["loop/1"])


@pytest.mark.parametrize("way", ["peer", "address", "subagent"])
async def test_a_model_can_start_a_run_with_the_fields_of_its_input(way):
    shop = Shop()

    async def refund(flow, claim: Claim) -> Receipt:
        return await flow.run("pay", shop.pay, claim.order, await flow.wait("amount", int))

    async with Supervisor() as s:
        s.host("refund", lambda id: Workflow(refund))
        s.host("clerk", lambda id: Agent(model, tools=[tools[way]]))
        spawned, address, clerk = (
            s.spawn(Workflow(refund)), s.address("refund", "1"), s.address("clerk", "1"),
        )  # fmt: skip
        tools = {
            "peer": peer(spawned, description="Refund."),
            "address": peer(address, description="Refund.", input=Claim),
            "subagent": subagent(Workflow(refund), description="Refund."),
        }
        model = ScriptedModel([call("refund", order=7), "Done."])
        await started(handle := clerk.send("Go."), "amount")
        assert await {"peer": spawned, "address": address, "subagent": clerk}[way].signal(
            "amount", 5
        )
        await handle.result()
    assert model.requests[-1].messages[-1].results[0].content == '{"order":7,"dollars":5}'


@spawned_and_hosted
@on_both_hosts
async def test_a_cancel_ends_all_that_was_started_and_starts_nothing(is_hosted):
    shop = Shop()
    agent = Agent(ScriptedModel([call("hang")]), tools=[shop.hang])

    async def work(flow):
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(flow.run, "run", shop.hang)
                group.start_soon(flow.ask, "ask", agent, "Go.")
                group.start_soon(flow.sleep, "sleep", DAY)
        finally:
            with anyio.CancelScope(shield=True):
                await flow.run("undo", shop.note, "undo")

    async with Supervisor() as s:
        handle = either(s, Workflow(work), is_hosted).send(None)
        await until(lambda: len(shop.done) == 2)
        handle.cancel()
        with pytest.raises(AgentAbortError):
            await handle.result()
        assert await states(handle) == dict.fromkeys(["run", "ask", "sleep"], "cancelled")
    assert shop.done == ["hang", "hang"]


@spawned_and_hosted
@on_both_hosts
async def test_leaving_waits_for_a_timer_but_not_for_a_signal(autojump_clock, is_hosted):
    async def work(flow):
        await flow.sleep("sleep", 3600)
        await flow.wait("never")

    events = []
    async with Supervisor(on_event=events.append) as s:
        handle = either(s, Workflow(work), is_hosted).send(None)
    ended = {e.name: e.action.state for e in events if isinstance(e, ActionFinished)}
    assert (handle.state, ended) == ("aborted", {"sleep": "done", "never": "cancelled"})
