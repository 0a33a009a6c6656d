"""A support agent asks a question, waits for a signed document, and follows up a week later.

Its process is killed twice on the way: while it waits for the signature, and during the week, which
here lasts a second. Run it as it is for a scripted model, or add
`--model anthropic:claude-haiku-4-5` for a real one.
"""

import argparse
import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from retinue import Agent, Later, Supervisor, ToolContext, ToolWaiting, ask_user, tool
from retinue.testing import ScriptedModel, call

WEEK = 1.0  # In your service it is 7 * 86400.

SYSTEM = (
    "You replace broken goods. Ask the customer where to deliver, have them sign the returns form, "
    "and set yourself a reminder to follow up. Then confirm."
)


def script(request):
    """Reads the history, as a model does: a list of replies would start again in each process."""
    last = request.messages[-1]
    match last.results[0].name if last.results else last.text:
        case "My lamp came broken.":
            return call("ask_user", question="Where shall we deliver?", choices=["Home", "Office"])
        case "ask_user":
            return call("get_signature", document="returns form")
        case "get_signature":
            return call("remind_me", note="Ask whether the new lamp works.")
        case "remind_me":
            return "A new lamp is on its way to your office."
    return "It has been a week. Does the new lamp work?"


def host_support(s: Supervisor, folder: Path, model: str | None) -> None:
    def support(id: str) -> Agent:
        async def get_signature(document: str, ctx: ToolContext) -> Later:
            """Have the customer sign a document."""
            print(f"The signing service gets the {document}.", flush=True)
            (folder / "reference").write_text(ctx.call_id)  # Its webhook will quote this.
            return Later({"document": document}, timeout=30 * 86400)

        @tool(idempotent=True)  # The key makes a repeat harmless.
        async def remind_me(note: str, ctx: ToolContext) -> str:
            """Get this note back in a week."""
            reminder = s.address("support", id).send(
                f"Reminder: {note}", delay=WEEK, key="follow-up"
            )
            await reminder.accepted()
            return "The reminder is set."

        tools = [ask_user(), get_signature, remind_me]
        return Agent(model or ScriptedModel(script), system=SYSTEM, tools=tools)

    s.host("support", support)


async def monday(s: Supervisor, folder: Path) -> None:
    handle = s.address("support", "ana").send("My lamp came broken.")
    (folder / "ticket").write_text(handle.id)
    async for event in handle.events():
        if isinstance(event, ToolWaiting):
            if event.call.tool != "ask_user":
                return
            print(f"Support: {event.info['question']}\nCustomer: Office", flush=True)
            await s.resolve(event.call_id, "Office")
    (await handle.result()).unwrap()


async def thursday(s: Supervisor, folder: Path) -> None:
    for waiting in await s.waiting():
        print(f"Still waiting: {waiting.tool} {waiting.info}", flush=True)
    await s.resolve((folder / "reference").read_text(), {"signed": True})  # This is the webhook.
    handle = await s.handle((folder / "ticket").read_text())
    print(f"Support: {(await handle.result()).unwrap()}", flush=True)


async def next_week(s: Supervisor, folder: Path) -> None:
    customer = s.address("support", "ana")
    while len(turns := await customer.turns()) < 2:
        await asyncio.sleep(0.1)
    print(f"Support: {(await (await s.handle(turns[1].id)).result()).unwrap()}")


DAYS = {"monday": monday, "thursday": thursday, "next_week": next_week}


async def serve(day: str, folder: Path, model: str | None) -> None:
    # A dead process holds a turn that it had not yet parked until the lease runs out.
    async with Supervisor(store=f"sqlite:///{folder}/agents.db?lease=1") as s:
        host_support(s, folder, model)
        await DAYS[day](s, folder)
        if day != "next_week":
            os.kill(os.getpid(), signal.SIGKILL)


def main(model: str | None) -> None:
    Agent(model or ScriptedModel(script))  # This checks the model's name.
    with tempfile.TemporaryDirectory() as folder:
        for day in DAYS:
            command = [sys.executable, __file__, *sys.argv[1:], "--day", day, "--folder", folder]
            ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            print(f"{ended.stdout}The process ended with status {ended.returncode}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--day", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.day:
        asyncio.run(serve(options.day, options.folder, options.model))
    else:
        main(options.model)
