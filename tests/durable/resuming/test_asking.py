"""An idempotent tool that asks addresses finds each answer again by what it asked."""

import json
import subprocess
import sys

import pytest
import trio

from retinue import Actor, Agent, Limits, ToolContext, peer, tool
from retinue.testing import ScriptedModel, call
from tests.agents.kit import counts, outcomes, requests, scripted
from tests.durable.kit import until
from tests.durable.resuming.kit import Site
from tests.support.release import LAST_OF_FORMAT_1, RELEASE, released_source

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


FORMAT_1 = """
import sys, trio
from retinue import Agent, Supervisor, peer, tool
from retinue.testing import ScriptedModel, call

async def main():
    @tool(idempotent=True)
    async def compare() -> str:
        await s.address("callee", "x").ask("price?")
        await s.address("callee", "y").ask("price?")
        await s.address("callee", "slow").ask("price?")

    async def reply(id):
        if id in ("slow", "peer"):
            asked.append(id)
            await trio.sleep_forever()
        return f"{id} said so"

    asked = []
    async with Supervisor(store=sys.argv[1], drain_timeout=0) as s:
        tools = [compare, peer(s.address("callee", "peer"), description="Ask.")]
        calls = [call(compare), call("callee", task="price?")]
        s.host("callee", lambda id: Agent(ScriptedModel(lambda _: reply(id))))
        s.host("lead", lambda id: Agent(ScriptedModel([calls]), tools=tools))
        s.address("lead", "1").send("go", key="k")
        while len(asked) < 2:
            await trio.sleep(0.005)

trio.run(main)
"""


@pytest.mark.parametrize(
    ("durable", "commit", "longest_id"),
    [
        ("sqlite", RELEASE, 500),
        ("valkey", RELEASE, 500),
        ("valkey", LAST_OF_FORMAT_1, 500),
        ("sqlite", LAST_OF_FORMAT_1, 10),
    ],
    indirect=["durable"],
)
async def test_calls_that_format_1_left_half_done_find_their_sends(
    durable, tmp_path, monkeypatch, commit, longest_id
):
    monkeypatch.setattr("retinue.durable.asker._LONGEST_ID", longest_id)
    source = str(released_source(tmp_path, commit))
    program = f"import sys; sys.path.insert(0, {source!r})\n{FORMAT_1}"
    subprocess.run([sys.executable, "-c", program, durable], check=True, timeout=120)

    @tool(idempotent=True)
    async def compare() -> list[str]:
        return [(await s.address("callee", id).ask("price?")).unwrap() for id in ("slow", "y", "x")]

    async with Site(durable).worker() as s:
        host_callee(s, asked := [])
        tools = [compare, peer(s.address("callee", "peer"), description="Ask.")]
        s.host("lead", lambda id: Agent(ScriptedModel(["done"]), tools=tools))
        result = await s.address("lead", "1").send("go", key="k").result()
        sends = [len(await s.address("callee", id).turns()) for id in ("x", "y", "slow", "peer")]
    (compared, _), (answer, _) = outcomes(result.turn.messages)
    assert json.loads(compared) == ["slow price? None", "y said so", "x said so"]
    assert (sorted(asked), sends) == ([answer, "slow price? None"], [1, 1, 1, 1])


@pytest.mark.parametrize("durable", ["postgres"], indirect=True)
async def test_ids_stay_short_down_a_long_chain_of_addresses(durable):
    """PostgreSQL cannot index one of a few thousand bytes."""
    waiting, ids = [], []

    def host(s, is_resumed):
        def make(id):
            @tool(idempotent=True)
            async def go_on(ctx: ToolContext) -> str:
                ids.append(ctx.call_id)
                if id == "24":
                    waiting.append(id)
                    return "end" if is_resumed else await trio.sleep_forever()
                return (await s.address("link", str(int(id) + 1)).ask("go")).unwrap()

            def reply(request):
                return call(go_on) if request.messages[-1].role == "user" else "done"

            return Agent(ScriptedModel(reply), tools=[go_on], limits=Limits(max_depth=100))

        s.host("link", make)
        return s.address("link", "1").send("go", key="k")

    async with Site(durable).worker() as s:
        host(s, False)
        await until(lambda: waiting)
    async with Site(durable).worker() as s:
        assert (await host(s, True).result()).usage.requests == 48
    assert (len(set(ids)), max(map(len, ids)) < 600) == (24, True)
