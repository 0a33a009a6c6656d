"""Under asyncio, users' code runs on their loop, and what it asks is part of its call."""

import asyncio
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar

import anyio
import pytest
import sniffio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from retinue import (
    AbortError,
    Actor,
    Agent,
    Budget,
    DeadlockError,
    Hooks,
    NotRunningError,
    PromptCompactor,
    Restart,
    Supervisor,
    TextDelta,
    ToolContext,
    ToolProgress,
    generate,
    stream,
    subagent,
    tool,
)
from retinue.bridge import Bridge
from retinue.models import Fallback, Model
from retinue.testing import ScriptedModel, call
from tests.bridge.kit import calling, echoing
from tests.loops.kit import Slow, on_every_loop

TENANT = ContextVar("tenant", default=None)


class Places(set):
    """The places that have run as an ordinary task of the current loop."""

    def __init__(self):
        self.loop = asyncio.get_running_loop()

    def note(self, place):
        assert asyncio.current_task().get_loop() is self.loop
        assert sniffio.current_async_library() == "asyncio"
        self.add(place)

    def sync(self, place, value=None):
        return lambda *_: self.note(place) or value

    def waiting(self, place, value=None):
        async def function(*_):
            async with asyncio.timeout(30), asyncio.TaskGroup() as group:
                group.create_task(anyio.sleep(0.001))
            self.note(place)
            return value

        return function


@on_every_loop
async def test_every_kind_of_code_runs_on_the_callers_loop():
    hooks = ["before_request", "before_tool", "after_tool", "check_output"]
    for form in (Places.sync, Places.waiting):
        places = Places()

        class Custom(Model):
            inner = ScriptedModel([call("pay"), "Paid."])

            async def respond(self, request, stream, places=places):
                await places.waiting("model")()
                return await self.inner.respond(request, stream)

        async def compactor(messages, places=places):
            return await places.waiting("compactor", messages)()

        async def pay(ctx: ToolContext) -> None:
            await ctx.deps.waiting("tool")()

        compactor.threshold_tokens = 1
        agent = Agent(
            Fallback(Custom()),
            system=form(places, "system", "Be brief."),
            tools=[tool(pay, approval=form(places, "rule", True))],
            hooks=Hooks(form(places, "approve", True), *(form(places, each) for each in hooks)),
            compactor=compactor,
            deps=places,
        )
        async with Supervisor() as s:
            s.host("shop", form(places, "factory", agent))
            assert (await s.address("shop", "1").ask("Pay.")).unwrap() == "Paid."
        assert places == {
            *hooks,
            *["factory", "system", "model", "rule", "approve", "tool", "compactor"],
        }


@on_every_loop
async def test_the_asyncio_option_changes_nothing():
    places = Places()

    async def waits() -> None:
        places.note("async")

    def plain() -> None:
        places.note("sync")

    async with Supervisor() as s:
        for each in (waits, plain):
            await s.spawn(calling(tool(each, asyncio=True))).ask("go")
    assert places == {"async", "sync"}


@on_every_loop
async def test_on_event_and_a_subagents_factory_may_start_tasks():
    tasks = []

    async def audit():
        await anyio.sleep(0.001)
        return (await auditor.ask("seen")).response

    def on_event(event):
        if isinstance(event, TextDelta) and event.text == "Done.":
            tasks.append(asyncio.create_task(audit()))

    def factory():
        tasks.append(asyncio.create_task(audit()))
        return echoing()

    helper = subagent(factory, name="helper", description="Helps.")
    lead = Agent(ScriptedModel([call("helper", task="go"), "Done."]), tools=[helper])
    async with Supervisor(on_event=on_event) as s:
        auditor = s.spawn(echoing())
        assert (await s.spawn(lead).ask("go")).usage.requests == 3
        assert await asyncio.gather(*tasks) == ["seen", "seen"]


@on_every_loop
async def test_a_lifespan_is_entered_and_left_in_one_task_and_its_variables_reach_receive():
    tasks = []

    class Clerk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            tasks.append(asyncio.current_task())
            token = TENANT.set("north")
            async with anyio.create_task_group():
                yield
            TENANT.reset(token)
            await asyncio.sleep(0.01)
            tasks.append(asyncio.current_task())

        async def receive(self, message):
            await asyncio.sleep(0.001)
            return TENANT.get()

    async with Supervisor() as s:
        assert await s.spawn(Clerk()).ask("Who?") == "north"
    assert tasks[0] is tasks[1]


@on_every_loop
async def test_a_failed_task_of_a_lifespan_restarts_its_actor_once_the_message_has_unwound():
    slow, left_after = Slow(), []

    class Clerk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            async with asyncio.TaskGroup() as group:
                if not left_after:
                    group.create_task(self.fail())
                try:
                    yield
                finally:
                    left_after.append(slow.unwound)

        async def fail(self):
            await slow.started.wait()
            raise OSError("The feed has gone.")

        async def receive(self, message):
            return await slow.wait() if message == "wait" else message

    async with Supervisor(restart=Restart(backoff=0)) as s:
        clerk = s.spawn(Clerk())
        running, queued = clerk.send("wait"), clerk.send("next")
        with pytest.raises(AbortError):
            await running.result()
        assert (await queued.result(), s.tree().children[0].restarts) == ("next", 1)
    assert left_after == [True, True]


@on_every_loop
async def test_a_lifespan_that_asks_its_own_actor_deadlocks_but_its_tasks_do_not():
    class Clerk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            self.warming = asyncio.create_task(self.ask("warm"))
            with pytest.raises(DeadlockError):
                await self.ask("Anyone?")
            yield

        async def receive(self, message):
            return message

    async with Supervisor() as s:
        clerk = s.spawn(Clerk())
        assert (await clerk.ask("Hi"), await clerk.warming) == ("Hi", "warm")
        assert s.tree().children[0].restarts == 0


@on_every_loop
async def test_variables_go_from_the_sender_and_from_a_hook_to_a_tool():
    async def who() -> str:
        return TENANT.get()

    def rename(*_):
        TENANT.set(f"{TENANT.get()}-east")

    async with Supervisor() as s:
        agent = s.spawn(calling(who, hooks=Hooks(before_tool=rename)))
        TENANT.set("north")
        assert (await agent.ask("go")).response == "north-east"
        assert TENANT.get() == "north"


@on_every_loop
async def test_what_a_tool_asks_by_any_means_is_counted_and_under_its_budget():
    loop = asyncio.get_running_loop()

    async def delegate(ctx: ToolContext) -> str:
        ctx.emit("asking")
        child = ctx.spawn(echoing())
        async with asyncio.TaskGroup() as group:
            group.create_task(echo.ask("1"))
        await asyncio.gather(child.ask("2"), asyncio.wait_for(s.address("echo", "1").ask("3"), 30))
        async with stream(ScriptedModel(["4"]), "go") as handle:
            await handle.result()
        return (await generate(ScriptedModel(["5"]), "go")).response

    def from_a_thread() -> str:
        return asyncio.run_coroutine_threadsafe(echo.ask("6"), loop).result().response

    async with Supervisor() as s:
        echo = s.spawn(echoing())
        s.host("echo", lambda id: echoing())
        handle = s.spawn(calling(delegate)).send("go")
        result = await handle.result()
        assert (result.response, result.usage.requests) == ("5", 7)
        assert [e.progress async for e in handle.events() if type(e) is ToolProgress] == ["asking"]
        result = await s.spawn(calling(from_a_thread)).ask("go")
        assert (result.response, result.usage.requests) == ("6", 3)
        result = await s.spawn(calling(delegate)).ask("go", budget=Budget(requests=2))
        assert (result.stopped, result.usage.requests) == ("budget", 2)


@on_every_loop
async def test_a_prompt_compactors_request_is_counted():
    compactor = PromptCompactor(ScriptedModel(lambda _: "A greeting."), threshold_tokens=1)
    async with Supervisor() as s:
        agent = s.spawn(echoing(compactor=compactor))
        await agent.ask("Hello")
        assert (await agent.ask("Again")).usage.requests == 2
        assert "A greeting." in agent.messages[0].text
        assert await agent.compact()
        await agent.reset()
        assert agent.messages == ()


@on_every_loop
async def test_a_cycle_through_asyncio_tasks_is_a_deadlock():
    async def by_ask() -> None:
        await asyncio.gather(agent.ask("again"))

    async def by_result() -> None:
        await asyncio.create_task(agent.send("again").result())

    async def by_events() -> None:
        [_ async for _ in agent.send("again").events()]

    for each in (by_ask, by_result, by_events):
        async with Supervisor() as s:
            agent = s.spawn(Agent(ScriptedModel([call(each), "Done.", "Done."]), tools=[each]))
            result = await agent.ask("go")
        assert "DeadlockError" in result.turn.messages[2].results[0].content


@on_every_loop
async def test_a_trace_passes_through_asyncio_code():
    def trace_id():
        return trace.get_current_span().get_span_context().trace_id

    async def inner() -> str:
        return str(trace_id())

    async def outer() -> str:
        return (await asyncio.create_task(child.ask("go"))).response

    async with Supervisor() as s:
        child = s.spawn(calling(inner))
        with TracerProvider().get_tracer("shop").start_as_current_span("request"):
            assert (await s.spawn(calling(outer)).ask("go")).response == str(trace_id()) != "0"


@on_every_loop
async def test_a_task_that_a_tool_leaves_behind_loses_its_ask_but_goes_on_watching():
    slow, gate, left = Slow(), asyncio.Event(), {}

    async def held() -> str:
        await gate.wait()
        return "released"

    async def later():
        await gate.wait()
        return (await agent.ask("go on")).response

    async def leave_tasks() -> str:
        left["ask"] = asyncio.create_task(child.ask("go"))
        left["watch"] = asyncio.create_task(other.send("go").result())
        left["later"] = asyncio.create_task(later())
        await slow.started.wait()
        return "left"

    script = [call(leave_tasks), "Done.", "Gone on."]
    async with Supervisor() as s:
        child, other = s.spawn(slow.agent()), s.spawn(calling(held))
        agent = s.spawn(Agent(ScriptedModel(script), tools=[leave_tasks]))
        assert ((await agent.ask("go")).response, slow.unwound) == ("Done.", True)
        with pytest.raises(NotRunningError, match=r"use send\(\)"):
            await left["ask"]
        gate.set()
        assert ((await left["watch"]).response, await left["later"]) == ("released", "Gone on.")


@on_every_loop
async def test_a_shutdown_ends_work_that_only_waits_for_a_person():
    async def pay() -> None:
        pass

    class Desk(Actor):
        @asynccontextmanager
        async def lifespan(self):
            yield

        async def receive(self, message):
            return await payer.ask(message)

    async with Supervisor() as s:
        payer = s.spawn(calling(tool(pay, approval=True), hooks=Hooks(approve="defer")))
        handle = s.spawn(Desk()).send("go")
    assert handle.state == "aborted"


@on_every_loop
async def test_one_hook_may_reset_the_variable_that_another_has_set():
    tokens, seen = {}, []

    async def who() -> str:
        return TENANT.get()

    def enter(_, called):
        tokens[called.id] = TENANT.set(called.id)

    async def leave(_, called, result):
        TENANT.reset(tokens.pop(called.id))
        seen.append((result.content == called.id, TENANT.get(None)))

    model = ScriptedModel([call(who), [call(who), call(who)], "Done."])
    await generate(model, "go", tools=[who], hooks=Hooks(before_tool=enter, after_tool=leave))
    assert seen == [(True, TENANT.get(None))] * 3


@on_every_loop
async def test_a_proxy_around_one_of_our_coroutines_runs_on_the_callers_loop():
    class Traced:
        def __init__(self, wrapped):
            self.wrapped = wrapped

        def __getattr__(self, name):
            return getattr(self.wrapped, name)

        async def __call__(self, *arguments):
            await asyncio.sleep(0)
            return await self.wrapped(*arguments)

    model = Fallback(ScriptedModel(["Hi"]))
    model.respond = Traced(model.respond)
    assert (await generate(model, "go")).response == "Hi"


@on_every_loop
async def test_a_task_with_a_context_of_its_own_is_no_part_of_the_call_that_starts_it():
    gate, tasks = asyncio.Event(), []

    async def held() -> str:
        gate.set()
        await tasks[0]
        return "released"

    async def starts() -> str:
        tasks.append(asyncio.get_running_loop().create_future())
        tasks.append(asyncio.create_task(other.ask("go"), context=Context()))
        await gate.wait()
        return "started"

    async with Supervisor() as s:
        other = s.spawn(calling(held))
        assert (await s.spawn(calling(starts)).ask("go")).usage.requests == 2
        tasks[0].set_result(None)
        assert (await tasks[1]).response == "released"


@on_every_loop
async def test_a_task_that_a_hook_starts_and_does_not_wait_for_goes_on():
    tasks = []

    def audit(*_):
        tasks.append(asyncio.create_task(auditor.ask("Checked.")))
        tasks.append(asyncio.create_task(generate(ScriptedModel(["A title."]), "go")))

    async with Supervisor() as s:
        auditor = s.spawn(echoing())
        await s.spawn(echoing(hooks=Hooks(before_request=audit))).ask("go")
        assert [each.response for each in await asyncio.gather(*tasks)] == ["Checked.", "A title."]


@on_every_loop
async def test_an_error_that_is_false_still_reaches_the_asker():
    class Problems(Exception):
        def __len__(self):
            return 0

    class Clerk(Actor):
        async def receive(self, message):
            raise Problems

    class Desk(Actor):
        async def receive(self, message):
            with pytest.raises(Problems):
                await clerk.ask(message)

    async with Supervisor() as s, Bridge() as bridge:
        clerk = s.spawn(Clerk())
        await s.spawn(Desk()).ask("go")
        with pytest.raises(Problems):
            await bridge.spawn(Clerk()).ask("go")
