"""Conversations of every shape, by the public names that all releases have.

As a program, it stores them with the release that is on its path, prints what that release then
reads back, and dies with some turns still leased.
"""

import json
import os
import sys

import msgspec
import trio

from retinue import (
    Agent,
    Hooks,
    Message,
    ModelFailure,
    RetinueError,
    Supervisor,
    Text,
    handoff,
    tool,
)
from retinue.testing import ScriptedModel, call


def exchange(text):
    return [Message("user", (Text(text),)), Message("assistant", (Text(f"Re: {text}"),))]


class Compactor:
    """Keeps the last exchange and the new input."""

    threshold_tokens = 1

    def __call__(self, messages):
        return [Message("user", (Text("Summary."),)), *messages[-3:]][len(messages) < 5 :]


def make(id, ran, is_old=False):
    @tool(approval=True)
    async def refund() -> str:
        ran.append(f"refund {id}")
        return "Refunded."

    async def charge() -> str:
        ran.append(f"charge {id}")
        await trio.sleep_forever()

    def reply(request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.parts[0].content
        if last.text in ("refund", "charge", "transfer_to_sales"):
            return call(last.text)
        if last.text == "flaky" and is_old:
            return ModelFailure("Busy.", "overloaded", 529)
        return (
            ModelFailure("No.", "authentication", 401)
            if last.text == "fail"
            else f"Re: {last.text}"
        )

    sales = Agent(ScriptedModel(lambda _: "Sales here."), name="sales")
    return Agent(
        ScriptedModel(reply),
        tools=[refund, charge, handoff(sales, description="Orders.")],
        hooks=Hooks(approve="defer"),
        history=exchange("seed") if id in ("seeded", "emptied") else (),
        compactor=Compactor() if id == "compacted" else None,
    )


SAID = {
    "plain": ["one", "fail", "one", "two"],
    "compacted": ["one", "two", "three", "four"],
    "seeded": ["one", "transfer_to_sales", "two"],
    "handed": ["transfer_to_sales"],
    "emptied": ["one"],
    "reset": ["one"],
    "flaky": ["one", "flaky"],
    "crashed": ["one"],
    "failed": ["fail"],
}
WAITING = ["zoe", "ana", "max"]
IDS = [*SAID, *WAITING, "cancelled", "queued"]


async def until(condition):
    with trio.fail_after(60):
        while not await condition():
            await trio.sleep(0.005)


async def fill(s, ran):
    """Returns the ids of the handles, by their conversation and key."""
    s.host("shop", lambda id: make(id, ran, is_old=True))
    ids = {}

    def send(id, text, key, kind="shop"):
        ids[f"{id} {key}"] = (handle := s.address(kind, id).send(text, key=key)).id
        return handle

    for id, texts in SAID.items():
        for number, text in enumerate(texts):
            await send(id, text, str(number)).result()
    await s.address("shop", "emptied").reset()
    await s.address("shop", "reset").reset([*exchange("one"), *exchange("old")])
    await send("reset", "two", "1").result()
    for count, id in enumerate(WAITING, 1):
        send(id, "refund", "0")

        async def has_asked(count=count):
            return len(await s.approvals()) == count

        await until(has_asked)
    for number in range(1, 4):
        await send("ana", f"then {number}", str(number)).accepted()
    await send("cancelled", "never", "0", "unhosted").accepted()
    await s.address("unhosted", "cancelled").clear("changed my mind")
    for id in ("queued", "cancelled", "behind"):
        await send(id, "later", "1", "unhosted").accepted()
    send("crashed", "charge", "1")

    async def has_charged():
        return ran

    await until(has_charged)
    return ids


async def histories(s):
    found = {id: await s.address("shop", id).history() for id in IDS}
    return json.loads(msgspec.json.encode(found))


async def main(url):
    async with Supervisor(store=url) as s:
        ids = await fill(s, [])
        print(json.dumps({"ids": ids, "histories": await histories(s)}), flush=True)
        os._exit(0)


async def retry(url, mode):
    """Send a failed key again, and leave it queued unless `mode` is `"begun"`."""
    asked = trio.Event()

    def hang(_):
        asked.set()
        return trio.sleep_forever()

    if mode == "failed twice":
        async with Supervisor(store=url, drain_timeout=0) as s:
            s.host("shop", lambda id: make(id, [], is_old=True))
            await s.address("shop", "flaky").ask("flaky", key="1")
    async with Supervisor(store=url, drain_timeout=0) as s:
        await s.address("shop", "flaky").send("flaky", key="1").accepted()
        if mode == "begun":
            s.host("shop", lambda id: Agent(ScriptedModel(hang)) if id == "flaky" else make(id, []))
            await asked.wait()


async def stay(url, mode):
    """Keep the store open until a line comes, and then send."""
    async with Supervisor(store=url) as s:
        if mode == "busy":
            s.host("shop", lambda id: make(id, []))
            await s.address("shop", "plain").ask("Are you there?")
        print("ready", flush=True)
        await trio.to_thread.run_sync(sys.stdin.readline)
        try:
            await s.address("shop", "late").send("Hello.").accepted()
            print("accepted", flush=True)
        except RetinueError as error:
            print(error.code, flush=True)
        os._exit(0)


if __name__ == "__main__":
    if sys.argv[2:]:
        trio.run(stay if sys.argv[2] in ("idle", "busy") else retry, *sys.argv[1:])
    else:
        trio.run(main, sys.argv[1])
