"""An idempotent tool that asks addresses finds each answer again by what it asked."""

import json
import subprocess
import sys

import pytest
import trio

from retinue import Actor, Agent, ModelFailure, ToolContext, peer, tool
from retinue.testing import ScriptedModel, call
from tests.agents.kit import counts, outcomes, requests, scripted
from tests.durable.kit import until
from tests.durable.resuming.kit import Site
from tests.support.release import released_source

QUESTIONS = {
    "two addresses": [("x", "price?", None), ("y", "price?", None)],
    "two texts": [("x", "price?", None), ("x", "stock?", None)],
    "two contexts": [("x", "price?", {"item": 1}), ("x", "price?", {"item": 2})],
}


def host_callee(s, asked):
    def make(id):
        def reply(request):
            asked.append(answer := f"{id} {request.messages[-1].text} {request.system}")
            return answer

        return Agent(ScriptedModel(reply), system=lambda ctx: str(ctx.context.get("item")))

    s.host("callee", make)


class Relay(Actor):
    async def receive(self, ask):
        return await ask()


@pytest.mark.parametrize("through_actor", [False, True])
@pytest.mark.parametrize("questions", QUESTIONS.values(), ids=QUESTIONS)
async def test_asks_are_matched_in_any_order(site, questions, through_actor):
    asked, answers = [], []

    def host(s, is_resumed):
        async def ask(id, text, context):
            return (await s.address("callee", id).ask(text, context=context)).unwrap()

        @tool(idempotent=True)
        async def compare(ctx: ToolContext) -> list[str]:
            found = {}
            for n in (1, 0) if is_resumed else (0, 1):
                work = lambda n=n: ask(*questions[n])  # noqa: E731
                found[n] = await (ctx.spawn(Relay()).ask(work) if through_actor else work())
            answers.append([found[0], found[1]])
            return answers[-1] if is_resumed else await trio.sleep_forever()

        host_callee(s, asked)
        s.host("lead", lambda id: scripted(call(compare), "done", tools=[compare]))
        return s.address("lead", "1").send("go", key="k")

    async with site.worker() as s:
        host(s, False)
        await until(lambda: answers)
    async with site.worker() as s:
        result = await host(s, True).result()
    assert answers == [asked, asked]
    assert counts(result.usage) == requests(4)


async def test_an_answer_outlasts_the_retention_of_its_handle(site):
    asked, answers = [], []

    def host(s):
        @tool(idempotent=True)
        async def twice() -> list[str]:
            callee = s.address("callee", "x")
            answers.append([(await callee.ask("again?")).turn.id for _ in range(2)])
            return answers[-1] if answers[1:] else await trio.sleep_forever()

        host_callee(s, asked)
        s.host("lead", lambda id: scripted(call(twice), "done", tools=[twice]))
        return s.address("lead", "1").send("go", key="k")

    async with site.worker(retention=0.05) as s:
        host(s)
        await until(lambda: answers)
        await trio.sleep(0.1)
    async with site.worker() as s:
        assert (await host(s).result()).ok
    assert (answers[1], len(set(answers[0])), len(asked)) == (answers[0], 2, 2)


FIRST_RELEASE = """
import sys, trio
from retinue import Agent, Supervisor, tool
from retinue.testing import ScriptedModel, call

async def main():
    @tool(idempotent=True)
    async def compare() -> str:
        await s.address("callee", "x").ask("price?")
        await s.address("callee", "y").ask("price?")
        asked.set()
        await trio.sleep_forever()

    asked = trio.Event()
    async with Supervisor(store=sys.argv[1], drain_timeout=0) as s:
        s.host("callee", lambda id: Agent(ScriptedModel([f"{id} said so"])))
        s.host("lead", lambda id: Agent(ScriptedModel([call(compare)]), tools=[compare]))
        s.address("lead", "1").send("go", key="k")
        await asked.wait()

trio.run(main)
"""


def run_released(tmp_path, program, url):
    program = f"import sys; sys.path.insert(0, {str(released_source(tmp_path))!r})\n{program}"
    return subprocess.check_output([sys.executable, "-c", program, url], text=True, timeout=120)


async def test_a_call_that_the_first_release_started_finds_its_sends(durable, tmp_path):
    run_released(tmp_path, FIRST_RELEASE, durable)

    @tool(idempotent=True)
    async def compare() -> list[str]:
        return [(await s.address("callee", id).ask("price?")).unwrap() for id in "yx"]

    async with Site(durable).worker() as s:
        host_callee(s, asked := [])
        s.host("lead", lambda id: scripted(call(compare), "done", tools=[compare]))
        result = await s.address("lead", "1").send("go", key="k").result()
    ((content, _),) = outcomes(result.turn.messages)
    assert (json.loads(content), asked) == (["y said so", "x said so"], [])


TAKES_OVER = """
import sys, trio
from retinue import Agent, Supervisor, peer, tool
from retinue.testing import ScriptedModel

async def main():
    @tool(idempotent=True)
    async def ask_y() -> str:
        return (await s.address("callee", "y").ask("pay")).unwrap()

    async with Supervisor(store=sys.argv[1]) as s:
        tools = [peer(s.address("callee", "x"), description="Ask."), ask_y]
        s.host("callee", lambda id: Agent(ScriptedModel(lambda _: print(id) or "paid")))
        s.host("lead", lambda id: Agent(ScriptedModel(["done"]), tools=tools))
        (await s.address("lead", "1").ask("go", key="k")).unwrap()

trio.run(main)
"""


async def test_the_first_release_finds_the_sends_of_a_call_that_it_takes_over(durable, tmp_path):
    @tool(idempotent=True)
    async def ask_y() -> str:
        return (await s.address("callee", "y").ask("pay")).unwrap()

    asked = []
    async with Site(durable).worker() as s:
        tools = [peer(s.address("callee", "x"), description="Ask."), ask_y]
        model = ScriptedModel(lambda request: asked.append(request) or trio.sleep_forever())
        s.host("callee", lambda id: Agent(model))
        s.host("lead", lambda id: scripted([call("callee", task="pay"), call(ask_y)], tools=tools))
        s.address("lead", "1").send("go", key="k")
        await until(lambda: len(asked) == 2)
    assert sorted(run_released(tmp_path, TAKES_OVER, durable).split()) == ["x", "y"]


async def test_a_key_holds_once_the_first_release_has_finished_its_second_try(durable, tmp_path):
    model = ScriptedModel(lambda _: ModelFailure("down", status=503))
    async with Site(durable).worker() as s:
        s.host("lead", lambda id: Agent(model))
        assert not (await s.address("lead", "1").ask("go", key="k")).ok
    async with Site(durable).worker() as s:
        await s.address("lead", "1").send("go", key="k").accepted()
    run_released(tmp_path, TAKES_OVER, durable)
    async with Site(durable).worker() as s:
        s.host("lead", lambda id: Agent(model))
        assert (await s.address("lead", "1").ask("go", key="k")).unwrap() == "done"
