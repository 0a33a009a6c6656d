"""What a cancel means to asyncio code, where that is not simply what it means under trio."""

import asyncio

import pytest

from retinue import Agent, NotRunningError, Supervisor, ToolStarted, Usage
from retinue.models import Model
from retinue.testing import call
from tests.agents.kit import aborted, counts, outcomes, scripted
from tests.support.virtual_loop import now, on_virtual_loop


class Slow(Model):
    """Reports its input, answers never, and takes a second to stop."""

    began = ended = 0

    async def respond(self, request, stream):
        self.began += 1
        stream.report_usage(Usage(input_tokens=7))
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1)
            self.ended += 1


@on_virtual_loop
async def test_a_request_that_is_counted_was_made_however_early_the_cancel():
    made = set()
    async with Supervisor() as s:
        for passes in range(10):
            handle = s.spawn(Agent(model := Slow())).send("go")
            for _ in range(passes):
                await asyncio.sleep(0)
            handle.cancel()
            assert (await aborted(handle)).usage.requests == model.began == model.ended
            made.add(model.began)
    assert made == {0, 1}


@on_virtual_loop
async def test_a_call_that_is_on_record_as_started_runs_as_far_as_its_first_wait():
    async def pay() -> str:
        steps.append("began")
        await asyncio.sleep(0)
        steps.append("paid")

    steps = []
    async with Supervisor(on_event=lambda e: isinstance(e, ToolStarted) and handle.cancel()) as s:
        handle = s.spawn(scripted(call(pay), tools=[pay])).send("go")
        await aborted(handle)
    assert steps == ["began"]


@on_virtual_loop
async def test_a_cancel_comes_once_so_clean_up_can_wait_and_ask():
    async def tidy() -> str:
        try:
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            await asyncio.sleep(1)
            answer = await clerk.ask("Undo it.")
            await asyncio.sleep(1)
            return answer.unwrap()

    async with Supervisor() as s:
        clerk = s.spawn(scripted("Undone.", name="clerk"))
        agent = s.spawn(scripted(call(tidy), "never", tools=[tidy]))
        handle = agent.send("go")
        await asyncio.sleep(1)
        handle.cancel()
        await asyncio.sleep(0.5)
        agent.clear()
        error = await aborted(handle)
        assert (now(), outcomes(error.messages)) == (3, [("Undone.", False)])
        assert error.usage.requests == 2


@on_virtual_loop
async def test_the_ask_of_a_task_that_a_tool_leaves_behind_is_aborted_when_the_tool_returns():
    async def leave() -> str:
        left.append(asyncio.create_task(clerk.ask("go")))
        await asyncio.sleep(1)
        return "left"

    left, model = [], Slow()
    async with Supervisor() as s:
        clerk = s.spawn(Agent(model))
        result = await s.spawn(scripted(call(leave), "done", tools=[leave])).ask("go")
        assert (now(), model.ended, counts(result.usage)) == (2, 1, (3, 27, 10))
        with pytest.raises(NotRunningError, match=r"use send\(\)"):
            await left[0]


@pytest.mark.parametrize(("is_grouped", "not_yet_aborted"), [(False, 0), (True, 1)])
@on_virtual_loop
async def test_an_abort_reaches_a_child_at_once_unless_a_task_group_is_between(
    is_grouped, not_yet_aborted
):
    async def consult() -> None:
        if is_grouped:
            async with asyncio.TaskGroup() as group:
                group.create_task(clerk.ask("go"))
        else:
            await asyncio.gather(clerk.ask("go"))

    async with Supervisor() as s:
        clerk = s.spawn(Agent(model := Slow()))
        handle = s.spawn(scripted(call(consult), tools=[consult])).send("go")
        await asyncio.sleep(1)
        handle.cancel()
        assert clerk.clear() == not_yet_aborted
        await aborted(handle)
        assert (now(), model.ended) == (2, 1)
