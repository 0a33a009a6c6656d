"""A workflow labels 1,000 documents, eight at a time, on a $0.10 budget that is too small for all.

Its process is killed after 300 of them. The next one goes on with what is left of the budget, and
says how many it could not label. Run it as it is for a scripted model, or add
`--model anthropic:claude-haiku-4-5` for a real one. A budget in dollars needs that model's price,
so install `retinue[prices]` too.
"""

import argparse
import asyncio
import itertools
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Literal

from retinue import ActionFinished, Agent, Budget, Flow, ParseFailure, Price, Supervisor, Workflow
from retinue.testing import ScriptedModel

TEXTS = ["Please pay $40 for the lamp by Friday.", "The lamp came broken, and I am not happy."]
DOCUMENTS = {f"letter-{n:04}": TEXTS[n % 2] for n in range(1000)}


async def label_all(flow: Flow[Agent], prefix: str) -> dict[str, str]:
    names = await flow.run("list", list_documents, prefix, idempotent=True)
    return dict(zip(names, await flow.map("label", label, names, concurrency=8), strict=True))


def list_documents(prefix: str) -> list[str]:
    return [name for name in DOCUMENTS if name.startswith(prefix)]


async def label(flow: Flow[Agent], name: str) -> str:
    text = f"{name}: {DOCUMENTS[name]}"
    result = await flow.ask("read", flow.deps, text, output=Literal["invoice", "complaint"])
    if result.ok:
        return result.response
    # A spent budget raises nothing. The map goes on, and each later ask stops before its request.
    if isinstance(result.error, ParseFailure) and result.error.stopped == "budget":
        return "not labelled, for lack of budget"
    return f"failed: {result.error.message}"


def reader(model: str | None, folder: Path) -> Agent:
    def script(request):
        name, _, text = request.messages[0].text.partition(": ")
        with (folder / "requests.txt").open("a") as file:  # This is what a provider would bill.
            print(name, file=file)
        return '{"value": "invoice"}' if "pay" in text else '{"value": "complaint"}'

    scripted = ScriptedModel(script, price=Price(input=5, output=25), record=False)
    return Agent(model or scripted, name="reader", system="Say what kind of letter this is.")


async def serve(folder: Path, model: str | None, *, crash: bool) -> None:
    agent, finished = reader(model, folder), itertools.count()

    def watch(event):
        if crash and isinstance(event, ActionFinished) and next(finished) == 300:
            os.kill(os.getpid(), signal.SIGKILL)

    # A dead process holds its runs until their lease runs out, by default after 10 seconds.
    async with Supervisor(store=f"sqlite:///{folder}/agents.db?lease=1", on_event=watch) as s:
        s.host("labels", lambda id: Workflow(label_all, deps=agent, budget=Budget(usd=0.10)))
        # Both processes send this. The key makes the second send a handle to the first.
        result = await s.address("labels", "inbox").send("letter", key="may").result()
    for outcome, count in sorted(Counter(result.unwrap().values()).items()):
        print(f"{count} {outcome}")
    print(f"The run counted {result.usage.requests} requests, for ${result.usage.usd:.4f}.")


def main(model: str | None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        reader(model, folder)  # This checks the model's name.
        first = subprocess.run([sys.executable, __file__, *sys.argv[1:], "--crash-in", folder])
        print(f"The first process ended with status {first.returncode}.")
        asyncio.run(serve(folder, model, crash=False))
        if not model:
            asked = (folder / "requests.txt").read_text().split()
            seen = len(set(asked))
            print(f"The model saw {seen} documents.")
            print(f"The kill lost {len(asked) - seen} answers, which were asked for again.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--crash-in", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.crash_in:
        asyncio.run(serve(options.crash_in, options.model, crash=True))
    else:
        main(options.model)
