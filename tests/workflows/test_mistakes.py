"""A mistake gets an error that names the action and the way out, and repeats nothing."""

import asyncio
import threading
from contextlib import closing

import anyio
import pytest

from retinue import (
    ActionError,
    Agent,
    Hooks,
    RetinueError,
    Supervisor,
    ToolFatalError,
    Workflow,
    tool,
)
from retinue.bridge import Bridge
from retinue.models import OpenAI
from retinue.testing import ScriptedModel, call
from tests.support.hosts import on_both_hosts
from tests.workflows.kit import Claim, Receipt, Shop, run_once, started, states

NOTE = Shop().note


async def twice(flow):
    await flow.sleep("step", 0)
    await flow.run("step", NOTE, 1)


async def takes_a_claim(flow, claim: Claim): ...


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        (twice, "DUPLICATE_ACTION", "'step' is used twice"),
        (lambda f: f.run("a", NOTE, 1, retries=2), "INVALID_OPTIONS", "'a'.*idempotent=True"),
        (lambda f: f.run("a", NOTE(1)), "INVALID_OPTIONS", r"flow.run\('a', note, ...\)"),
        (lambda f: f.run("a", "note"), "INVALID_OPTIONS", "'a' needs a function"),
        (lambda f: f.run("a", NOTE, what=1), "INVALID_OPTIONS", r"'a'.*partial\(function, what="),
        (lambda f: f.run("", NOTE), "INVALID_OPTIONS", "name of an action"),
        (lambda f: f.run("a" * 1001, NOTE), "INVALID_OPTIONS", "1,000 characters"),
        (lambda f: f.ask("a", NOTE, "Go."), "INVALID_OPTIONS", r"'a'.*flow.run\(\)"),
        (lambda f: f.wait("a", 60), "INVALID_OPTIONS", "'a'.*60 is no type"),
        (lambda f: f.sleep("a", float("nan")), "INVALID_OPTIONS", "seconds must be"),
        (lambda f: f.map("a", NOTE, [1]), "INVALID_OPTIONS", "'a' must take a flow and an item"),
        (lambda f: f.map("a", takes_a_claim, "ab"), "INVALID_OPTIONS", "'a' must be a list"),
        (lambda f: f.map("a", takes_a_claim, [1]), "INVALID_OPTIONS", "'a'.*as Claim"),
        (lambda f: anyio.to_thread.run_sync(threading.Lock), "RESULT_NOT_STORED", "type lock"),
        (takes_a_claim, "INVALID_INPUT", "takes claim: Claim.*got `null`"),
    ],
)
async def test_a_wrong_call_is_refused(function, code, words):
    with pytest.raises(RetinueError, match=words) as caught:
        await run_once(function)
    assert caught.value.code == code


def plain(flow, input): ...


async def many(flow, first, second): ...


async def no_flow(claim: Claim): ...


async def no_flow_of_two(orders: list[int], dollars: int): ...


async def unknown_type(flow, input: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Workflow(plain), "'plain' with `async def`"),
        (lambda: Workflow(many), "in one Struct"),
        (lambda: Workflow(no_flow), "begins with `claim: Claim`. Put `flow` before"),
        (lambda: Workflow(no_flow_of_two), r"begins with `orders: list\[int\]`"),
        (lambda: Workflow(unknown_type), "Missing.*top level"),
        (lambda: Workflow("refund"), "not 'refund'"),
        (lambda: Workflow(twice, hooks=Hooks(before_tool=print)), "only approve"),
    ],
)
def test_a_wrong_workflow_is_refused_as_it_is_made(make, words):
    with pytest.raises(RetinueError, match=words):
        make()


async def test_a_function_is_not_hosted_in_place_of_its_workflow():
    async with Supervisor() as s:
        for mistake in (takes_a_claim, twice, Workflow(twice), lambda: Workflow(twice)):
            with pytest.raises(RetinueError, match=r"lambda id: Workflow\(function\)"):
                s.host("refund", mistake)
        s.host("refund", lambda id: twice)
        with pytest.raises(RetinueError, match=r"must return.*Workflow\(function\)"):
            await s.address("refund", "7").ask(None)


def test_the_advice_for_an_action_that_needs_asyncio_holds():
    entered = []

    async def fetch(order: int) -> Receipt:
        entered.append(order)
        await (loop.create_future() if order < 3 else asyncio.sleep(0.001))
        return Receipt(order, 5)

    def ask(function, order):
        return s.spawn(Workflow(lambda flow: flow.run("fetch", function, order))).ask(None)

    with closing(asyncio.new_event_loop()) as loop, Bridge() as s:
        for order in (1, 2):
            with pytest.raises(ToolFatalError, match=r"fetch\(\) uses asyncio.*flow.run\(\)"):
                ask(fetch, order)
        assert ask(tool(asyncio=True)(fetch), 3).unwrap() == Receipt(3, 5)
    assert entered == [1, 3]  # Each call on the wrong loop may cost a pool a connection.


async def test_only_a_workflow_takes_none():
    async with Supervisor() as s:
        s.host("agent", lambda id: Agent(ScriptedModel(["Hello."])))
        with pytest.raises(RetinueError, match="Only a workflow takes None"):
            await (address := s.address("agent", "1")).ask(None)
        assert await address.history() == ()


@pytest.mark.parametrize("inside", ["run", "ask"])
@on_both_hosts
async def test_an_action_inside_an_action_is_refused(inside):
    shop = Shop()

    async def nesting(flow):
        async def outer() -> str:
            return await flow.run("inner", shop.note, "inner")

        if inside == "ask":
            agent = Agent(ScriptedModel([call(outer), "Done."]), tools=[outer])
            return (await flow.ask("outer", agent, "Go.")).turn.messages[2].results[0].content
        with pytest.raises(ActionError) as caught:
            await flow.run("outer", outer)
        assert caught.value.cause.code == "NESTED_ACTION"
        return caught.value.message

    assert "'inner' was called inside the action 'outer'" in await run_once(nesting)
    assert shop.done == []


@pytest.mark.parametrize(
    ("value", "words"), [(threading.Lock(), "type lock"), ("x" * (2**20 + 1), "may have 1 MiB")],
    ids=["lock", "large"],
)  # fmt: skip
async def test_a_call_whose_result_cannot_be_stored_never_runs_again(monkeypatch, value, words):
    monkeypatch.setattr("retinue.workflows.values.MAX_VALUE_MIB", 1)
    calls = []

    async def pay():
        calls.append(1)
        return value

    async with Supervisor() as s:
        s.host("pay", lambda id: Workflow(lambda flow: flow.run("pay", pay)))
        handle = s.address("pay", "1").send(None)
        for _ in range(2):
            with pytest.raises(ActionError, match=f"'pay' ran.*{words}") as caught:
                await handle.result()
            assert (caught.value.code, calls) == ("RESULT_NOT_STORED", [1])
            handle = await s.retry(handle.id)


async def test_a_result_that_no_longer_fits_waits_for_a_fixed_deploy(durable):
    shop = Shop()

    async def as_text(order: int, dollars: int) -> str:
        raise AssertionError

    def deploy(s, pay):
        async def refund(flow):
            try:
                receipt = await flow.run("pay", pay, 7, 5)
            except ActionError:
                await flow.run("undo", shop.note, "undo")
            await flow.wait("manager")
            return receipt

        s.host("refund", lambda id: Workflow(refund))

    async with Supervisor(store=durable) as s:
        deploy(s, shop.pay)
        await started(handle := s.address("refund", "7").send(None), "manager")
    async with Supervisor(store=durable) as s:
        deploy(s, as_text)
        await s.address("refund", "7").signal("manager")
        with pytest.raises(RetinueError, match=r"'pay'.*not of type str.*retry") as caught:
            await (await s.handle(handle.id)).result()
        assert caught.value.code == "ACTION_MISMATCH"
    async with Supervisor(store=durable) as s:
        deploy(s, shop.pay)
        with anyio.fail_after(20):
            assert (await (await s.retry(handle.id)).result()).unwrap() == Receipt(7, 5)
    assert shop.done == [("pay", 7, 5)]


@pytest.mark.parametrize(("limit", "value"), [("MAX_ACTIONS", 2), ("MAX_RUN_MIB", 5 / 2**20)])
async def test_no_action_starts_past_a_limit(monkeypatch, limit, value):
    monkeypatch.setattr(f"retinue.workflows.run.{limit}", value)
    shop = Shop()

    async def count(flow):
        for n in range(100, 105):
            await flow.run(f"step {n}", shop.note, n)

    with pytest.raises(RetinueError, match="'step 102' was not started") as caught:
        await run_once(count)
    assert (caught.value.code, shop.done) == ("ACTION_LIMIT", [100, 101])


async def test_a_key_reaches_neither_a_result_nor_an_error(tmp_path):
    key = "sk-" + "k" * 40
    model = OpenAI("gpt-5", api_key=key)

    async def fail():
        raise ValueError(key)

    async def leak(flow):
        await flow.run("read", NOTE, key)
        await flow.run("fail", fail)

    async with Supervisor(store=f"sqlite:///{tmp_path}/s.db") as s:
        s.host("leak", lambda id: Workflow(leak, deps=model))
        with pytest.raises(ActionError):
            await (handle := s.address("leak", "1").send(None)).result()
        assert await states(handle) == {"read": "done", "fail": "failed"}
        assert not any(key.encode() in file.read_bytes() for file in tmp_path.iterdir())


async def test_a_runs_results_are_counted_in_bytes(monkeypatch):
    monkeypatch.setattr("retinue.workflows.run.MAX_RUN_MIB", 1)

    async def work(flow):
        await flow.run("smiles", lambda: "🙂" * 2**18)
        await flow.sleep("next", 0)

    async with Supervisor() as s:
        with pytest.raises(RetinueError, match=r"'next' was not started.*1 MiB"):
            await s.spawn(Workflow(work)).ask(None)
