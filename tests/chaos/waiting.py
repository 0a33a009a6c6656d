"""Turns that wait while the workers come and go, and the rivals that race to end each wait."""

from collections import Counter
from contextlib import suppress
from random import Random

import trio

from retinue import (
    Agent,
    AgentAbortError,
    Allow,
    ApprovalDecided,
    ApprovalRequested,
    Hooks,
    Later,
    ToolFinished,
    ToolStarted,
    ToolWaiting,
    TurnEnded,
    TurnStarted,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.agents.kit import assert_sound, delegate, scripted

SECONDS = 0.8  # This is the deadline of a wait that has one, and how late its rivals may come.


def desk(log, id):
    """It has a payment approved, while its subagent waits for a signature."""
    timeout = SECONDS / 2 if id.endswith("deadline") else None

    async def sign() -> Later:
        log.note("signing", id)
        return Later(timeout=timeout)

    @tool(approval=True, approval_timeout=timeout)
    async def refund(to: str) -> str:
        log.note("refunded", id, to)
        return "refunded"

    def reply(request):
        calls = [call("refund", to="nobody"), call("clerk", task="Sign.")]
        return calls if request.messages[-1].text == "Go." else "Done."

    tools = [refund, delegate(scripted(call("sign"), "Signed.", name="clerk", tools=[sign]))]
    return Agent(ScriptedModel(reply, record=False), tools=tools, hooks=Hooks(approve="defer"))


class Races:
    def __init__(self, s, log, nursery, seed):
        self.winners = Counter()
        self._s, self._log, self._nursery = s, log, nursery
        self._random = Random(seed)
        self._count = 0

    def start(self, count):
        for _ in range(count):
            self._count += 1
            rival = ("nothing", "deadline", "abort", "steer")[self._count % 4]
            self._nursery.start_soon(self._race, f"{self._count}-{rival}", rival)

    async def _race(self, id, rival):
        """Two people answer each wait, at about the time of the `rival`."""
        s, address, won = self._s, self._s.address("desk", id), {"sign": [], "refund": []}
        handle, moment = address.send("Go."), self._random.uniform(0, SECONDS)

        async def soon(act, *arguments):
            await trio.sleep(moment + self._random.choice((0, 0, 0.005, 0.05)))
            await act(*arguments)

        async def answer(event, name):
            if isinstance(event, ToolWaiting):
                if await s.resolve(event.call.call_id, name):
                    won["sign"].append(name)
            elif await s.decide(event.request.id, Allow({"to": name}), by=name):
                won["refund"].append(name)

        async def cut():
            if rival == "abort":
                handle.cancel()
            elif rival == "steer":
                await (await address.steer("Never mind.", interrupt=True)).result()

        events = []
        async with trio.open_nursery() as nursery:
            async for event in handle.events():
                events.append(event)
                if isinstance(event, ToolWaiting | ApprovalRequested):
                    for name in ("ana", "ben"):
                        nursery.start_soon(soon, answer, event, name)
                if isinstance(event, ApprovalRequested):
                    nursery.start_soon(soon, cut)
        with suppress(*[AgentAbortError][: rival == "abort"]):
            assert (await handle.result()).unwrap() == "Done."
        assert_sound(await address.history())
        self._check(id, events, won)
        has_waited = any(isinstance(event, ToolWaiting) for event in events)  # A kill may cut it.
        for names in [won["refund"], won["sign"]][: 1 + has_waited]:
            self.winners["a person" if names else rival] += 1
        assert not self.winners["nothing"], "a wait ended with no answer and no rival"

    def _check(self, id, events, won):
        kinds = Counter(map(type, events))
        assert (kinds[ToolStarted], kinds[TurnStarted]) == (kinds[ToolFinished], kinds[TurnEnded])
        assert max(kinds[ToolWaiting], kinds[ApprovalRequested], kinds[ApprovalDecided]) <= 1
        results = [event.result for event in events if isinstance(event, ToolFinished)]
        assert [r.content for r in results if r.name == "sign" and not r.is_error] == won["sign"]
        assert [e.by for e in events if isinstance(e, ApprovalDecided) and e.by] == won["refund"]
        signed, refunded = (
            [line.detail for line in self._log.lines(what) if line.turn == id]
            for what in ("signing", "refunded")
        )
        assert len(signed) <= 1 and refunded in ([], won["refund"])
