"""A workflow's run and its actions as spans."""

from contextlib import suppress

import anyio
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased

from retinue import ActionError, Agent, AgentAbortError, Supervisor, ToolWaiting, Workflow, ask_user
from retinue.testing import ScriptedModel, call
from tests.agents.telemetry.test_spans import CAPTURE, as_data, named, outline
from tests.durable.kit import first, parked
from tests.support.hosts import on_both_hosts
from tests.workflows.kit import run_once, started


def lookup(what="secret"):
    with trace.get_tracer("test").start_as_current_span("mine"):
        return what


async def fetch(what="secret"):
    await anyio.sleep(0)
    return lookup(what)


async def fail():
    raise KeyError("secret")


def facts_of(spans, name, *keys):
    return [tuple(span.attributes.get(key) for key in keys) for span in named(spans(), name)]


@on_both_hosts
async def test_all_that_an_action_does_is_beneath_its_span(spans):
    async def page(flow, number):
        return await flow.run("fetch", fetch, number)

    async def report(flow):
        await flow.run("sync", lookup)
        await flow.run("async", fetch)
        await flow.ask("review", Agent(ScriptedModel(["secret"]), name="reviewer"), "secret")
        await flow.map("pages", page, [1, 2], concurrency=1)
        await flow.sleep("rest", 0)
        return "secret"

    await run_once(report)
    assert outline(as_data(spans())) == [
        "invoke_workflow report",
        "  flow.run sync", "    mine",
        "  flow.run async", "    mine",
        "  flow.ask review", "    invoke_agent reviewer", "      chat scripted",
        "  flow.map pages", *["    flow.run pages/*/fetch", "      mine"] * 2,
        "  flow.sleep rest",
    ]  # fmt: skip
    keys = "gen_ai.operation.name", "gen_ai.workflow.name"
    assert facts_of(spans, "invoke_workflow report", *keys) == [("invoke_workflow", "report")]
    assert facts_of(spans, "flow.run pages/*/fetch", "retinue.action.name") == [
        ("pages/0/fetch",), ("pages/1/fetch",),
    ]  # fmt: skip
    assert "secret" not in str(as_data(spans())) and all(span.status.is_ok for span in spans())


@pytest.mark.parametrize("has_content", [False, True])
async def test_each_ending_is_named_and_text_is_there_only_if_asked_for(
    spans, autojump_clock, monkeypatch, has_content
):
    monkeypatch.setenv(CAPTURE, str(has_content))

    async def item(flow, _):
        await flow.run("one", fail)

    async def trouble(flow):
        await flow.run("good", fetch)
        with suppress(ActionError):
            await flow.run("bad", fail, idempotent=True, retries=2)
        with suppress(ActionError):
            await flow.run("slow", anyio.sleep_forever, timeout=1)
        with suppress(ActionError):
            await flow.map("all", item, [1])
        with suppress(TimeoutError):
            await flow.wait("late", timeout=1)
        with anyio.move_on_after(1):
            await flow.wait("loser")
        await flow.wait("last")

    async with Supervisor() as s:
        await started(handle := s.spawn(Workflow(trouble)).send(None), "last")
        handle.cancel()
        with pytest.raises(AgentAbortError):
            await handle.result()
    keys = "retinue.action.state", "retinue.action.attempts", "error.type"
    assert {
        span.name: tuple(map(span.attributes.get, keys)) for span in spans() if "flow." in span.name
    } == {
        "flow.run good": ("done", 1, None),
        "flow.run bad": ("failed", 3, "KeyError"),
        "flow.run slow": ("unknown", 1, "OUTCOME_UNKNOWN"),
        "flow.run all/*/one": ("failed", 1, "KeyError"),
        "flow.map all": ("failed", 1, "KeyError"),
        "flow.wait late": ("failed", 1, "TimeoutError"),
        "flow.wait loser": ("cancelled", 1, None),
        "flow.wait last": ("cancelled", 1, "ABORTED"),
    }
    result = '"secret"' if has_content else None
    assert facts_of(spans, "flow.run good", "retinue.action.result") == [(result,)]
    assert ("secret" in str(as_data(named(spans(), "flow.run bad")))) == has_content
    assert ("secret" in str(as_data(spans()))) == has_content


async def refund(flow):
    await flow.run("check", fetch)
    await flow.wait("manager")
    await flow.wait("bank")
    await flow.run("pay", fetch)


async def across_three_workers(folder, between=lambda: None):
    store = f"sqlite:///{folder}/agents.db"
    async with Supervisor(store=store) as client:
        address = client.address("refund", "7")
        await (handle := address.send(None)).accepted()
        for signal in ("manager", "bank", None):
            async with Supervisor(store=store) as s:
                s.host("refund", lambda id: Workflow(refund))
                if signal is None:
                    (await (await s.handle(handle.id)).result()).unwrap()
                    return
                await started(await s.handle(handle.id), signal)
                await parked(s)
            between()
            await address.signal(signal)


@on_both_hosts
async def test_a_run_is_one_trace_across_workers_though_its_sender_had_none(
    spans, tmp_path, quick_parking
):
    await across_three_workers(tmp_path)
    assert outline(as_data(spans())) == [
        "invoke_workflow refund", "  flow.run check", "    mine", "  flow.wait manager",
        "  invoke_workflow refund", "    flow.wait manager", "    flow.wait bank",
        "  invoke_workflow refund", "    flow.wait bank", "    flow.run pay", "      mine",
    ]  # fmt: skip
    assert facts_of(spans, "flow.wait bank", "retinue.parked", "retinue.action.state") == [
        (True, None), (None, "done"),
    ]  # fmt: skip
    assert all(span.status.is_ok for span in spans())


async def test_a_run_that_was_not_sampled_stays_so(spans, tmp_path, quick_parking):
    trace.get_tracer_provider().sampler = sampler = ParentBased(ALWAYS_OFF)
    await across_three_workers(tmp_path, lambda: setattr(sampler, "_root", ALWAYS_ON))
    assert not spans()


async def test_a_parked_turn_of_an_agent_is_one_trace_too(spans, tmp_path, quick_parking):
    model = ScriptedModel([call("ask_user", question="Which?"), "Done.", "Again."])
    async with Supervisor(store=f"sqlite:///{tmp_path}/agents.db") as s:
        s.host("a", lambda id: Agent(model, tools=[ask_user()]))
        waiting = await first(ToolWaiting, s.address("a", "1").send("go"))
        await parked(s)
        await s.resolve(waiting.call_id, "That one.")
        await s.address("a", "1").ask("more")
    begun, resumed, later = (span.context.trace_id for span in named(spans(), "invoke_agent a"))
    assert begun == resumed != later
