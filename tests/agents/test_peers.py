import msgspec
import pytest
import trio

from retinue import Actor, Agent, RetinueError, ToolFatalError, parallelize, peer
from retinue.testing import ScriptedModel, call
from tests.agents.kit import (
    City,
    Stalling,
    aborted,
    batch,
    counts,
    outcomes,
    raising,
    requests,
    scripted,
    texts,
)


def asker(other, name="lead", **arguments):
    step = call(other.name, **(arguments or {"task": "go"}))
    return scripted(step, "done", name=name, tools=[peer(other, description="Ask.")])


class Census(Actor[City, int]):
    async def receive(self, message):
        return message.population


class Doubler(Actor):
    async def receive(self, message: int):
        return 2 * message


async def test_a_peer_remembers_and_its_usage_counts_for_each_caller(s):
    critic = s.spawn(Agent(ScriptedModel(lambda r: f"saw {len(r.messages)}"), name="critic"))
    lead = s.spawn(asker(critic))
    await lead.ask("one")
    assert counts((await lead.ask("two")).usage) == requests(3)
    assert outcomes(lead.messages) == [("saw 1", False), ("saw 3", False)]


@pytest.mark.parametrize(
    ("kind", "arguments", "start"),
    [
        (Census, {"name": "Oslo", "population": 7}, "7"),
        (Doubler, {"message": 4}, "8"),
        (Census, {"name": "Oslo"}, "Invalid arguments"),
    ],
)
async def test_a_plain_actor_takes_its_message_type(s, kind, arguments, start):
    lead = s.spawn(
        scripted(
            call("it", **arguments), "done", tools=[peer(s.spawn(kind("it")), description="Ask.")]
        )
    )
    await lead.ask("go")
    assert outcomes(lead.messages)[0][0].startswith(start)


async def test_a_peer_that_is_not_running_or_is_cleared_gives_an_error_result(s, autojump_clock):
    slow = Agent(Stalling(), name="slow")
    lead = s.spawn(asker(slow))
    await lead.ask("go")
    s.spawn(slow)
    handle = lead.send("again")
    await trio.sleep(1)
    slow.clear()
    assert (await handle.result()).response == "done"
    (absent, failed), (cleared, also_failed) = outcomes(lead.messages)
    assert "not running" in absent and "borted" in cleared and failed and also_failed


async def test_a_cancel_withdraws_only_the_callers_own_message(s, autojump_clock):
    slow = s.spawn(Agent(Stalling(), name="slow"))
    other, handle = slow.send("other"), s.spawn(asker(slow)).send("go")
    await trio.sleep(1)
    handle.cancel()
    await aborted(handle)
    assert (other.state, slow.clear(), texts(slow.messages)) == ("running", 1, ["other"])


async def test_a_fatal_error_has_one_link_for_each_level_of_peers_and_batches(s):
    original = ToolFatalError("stop")
    fail = parallelize(raising(original))
    leaf = s.spawn(scripted(["SECRET", batch("fail", {})], name="leaf", tools=[fail]))
    tools = [parallelize(peer(leaf, description="Ask."))]
    middle = s.spawn(scripted(batch("leaf", "a"), name="middle", tools=tools))
    with pytest.raises(ToolFatalError) as caught:
        await s.spawn(asker(middle)).ask("go")
    error = caught.value
    assert error.__cause__.__cause__ is original and original.__cause__ is None
    assert (error.tool_name, error.__cause__.tool_name) == ("middle", "leaf_batch")
    assert counts(error.usage) == requests(3)
    assert "SECRET" not in repr((error.messages, error.to_dict(), middle.messages))


@pytest.mark.parametrize("actor", ["critic", Actor()])
def test_peer_needs_an_actor_with_a_message_type(actor):
    with pytest.raises(RetinueError, match=r"peer\(\)"):
        peer(actor, description="Ask.")


async def test_an_actor_that_edits_its_message_leaves_the_callers_history_as_it_was(s):
    class Order(msgspec.Struct):
        notes: dict

    class Clerk(Actor[Order, str]):
        async def receive(self, message):
            message.notes["seen"].append("clerk")
            return "filed"

    lead = s.spawn(asker(s.spawn(Clerk("clerk")), notes={"seen": []}))
    await lead.ask("go")
    assert outcomes(lead.messages) == [("filed", False)]
    assert lead.messages[1].calls[0].arguments == {"notes": {"seen": []}}
