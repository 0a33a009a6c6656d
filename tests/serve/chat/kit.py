"""Agents for the chat protocols' tests."""

import itertools

import trio

from retinue import Agent, Hooks, parallelize, peer, subagent, tool
from retinue.models import Model
from retinue.serve.chat import GATHER_TIME
from retinue.testing import ScriptedModel, call

DEFER = Hooks(approve="defer")


def host(s, script, kind="lead", **options):
    model = script if isinstance(script, Model) else ScriptedModel(script)
    s.host(kind, lambda id: Agent(model, **options))
    return model


def host_two_levels_above(s, clerk, how):
    """A lead that reaches the clerk through an office, which is a subagent, a batch or a peer."""
    options = {"tools": [subagent(clerk, description="Pays.")], "hooks": DEFER}
    model = ScriptedModel([call("clerk", task="Pay."), "It is paid."])
    if how == "peer":
        host(s, model, "office", **options)
        office = peer(s.address("office", "t"), description="Works.")
    else:
        office = subagent(Agent(model, name="office", **options), description="Works.")
    first = call("office_batch", items=["Do."]) if how == "batch" else call("office", task="Do.")
    host(s, [first, "Done."], tools=[parallelize(office) if how == "batch" else office])


def refunding(paid, approver="user"):
    @tool(approval=True, approver=approver)
    async def refund(order: int) -> str:
        paid.append(order)
        return f"Refunded {order}."

    return refund


async def decided_meanwhile(s, run, decision):
    """What a run saw, if an operator decides once the front end has had time to ask its user."""

    async def operate():
        while not (waiting := await s.approvals()):
            await trio.sleep(0.01)
        await trio.sleep(3 * GATHER_TIME)
        assert await s.decide(waiting[0].id, decision)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(operate)
        return await run()


class Streaming(Model):
    """Answers by `speak(request, stream)`."""

    name = "streaming"

    def __init__(self, speak):
        self.speak = speak

    async def respond(self, request, stream):
        return await self.speak(request, stream)


def numbering():
    """A script that counts its replies, and answers "A" with "A 1". To "Pay" it calls `refund`."""
    numbers = itertools.count(1)

    def reply(request):
        last = request.messages[-1]
        if last.role == "user" and last.text == "Pay":
            return call("refund", order=next(numbers))
        question = next(m for m in reversed(request.messages) if m.role == "user")
        return f"{question.text} {next(numbers)}"

    return reply


def paying(paid):
    async def refund(order: int) -> None:
        paid.append(order)

    return refund


async def results_in(s, id="t"):
    history = await s.address("lead", id).history()
    return [result.content for message in history for result in message.results]


def screen(seen):
    """For `useChat`, each message's texts, and each call's output or else its state."""
    return [
        [
            part.get("text") or part.get("output") or part["state"]
            for part in message["parts"]
            if "text" in part or "state" in part
        ]
        for message in seen.messages
    ]


def said(seen):
    """For AG-UI, the text of each message but a subagent's."""
    own = (each for each in seen.messages if "subagentRunId" not in each)
    return [message["content"] for message in own if message.get("content")]


def resolving(seen, *payloads):
    return [
        {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}
        for interrupt, payload in zip(seen.interrupts, payloads, strict=True)
    ]


async def stored_texts(address):
    """What the transcript holds, which must also be what the model would see."""
    messages = [message for turn in await address.turns() for message in turn.messages]
    assert tuple(messages) == await address.history()
    return [message.text for message in messages if message.text]
