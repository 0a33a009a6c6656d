"""A workflow reviews a claim, waits for a manager, books a courier and pays.

If the payment fails, it calls the courier off. Its process is killed twice: while two claims wait
for the manager, and just after a payment. Run it as it is for a scripted model, or add
`--model anthropic:claude-haiku-4-5` for a real one.
"""

import argparse
import asyncio
import logging
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec import Struct

from retinue import ActionError, ActionStarted, Agent, Flow, Supervisor, Workflow
from retinue.testing import ScriptedModel

DAY = 86400


class Claim(Struct):
    order: int
    dollars: int
    reason: str


CLAIMS = [Claim(7, 240, "The desk came broken."), Claim(8, 180, "The chair came with three legs.")]


class Shop:
    """Stands for a bank and a courier. Its ledger is a file, which outlives the process."""

    def __init__(self, ledger: Path, *, crash: bool) -> None:
        self.ledger = ledger
        self.crash = crash

    def note(self, line: str) -> None:
        with self.ledger.open("a") as file:
            print(line, file=file)

    def book_courier(self, order: int) -> None:
        self.note(f"order {order}: courier booked")

    def cancel_courier(self, order: int) -> None:
        self.note(f"order {order}: courier called off")

    def pay(self, order: int, dollars: int) -> None:
        if order == 8:
            raise ValueError("The card is closed.")
        self.note(f"order {order}: paid ${dollars}")
        if self.crash:  # This is the worst moment: the money has gone, and the run does not know.
            os.kill(os.getpid(), signal.SIGKILL)

    def has_paid(self, order: int) -> bool:
        return f"order {order}: paid" in self.ledger.read_text()


class Deps(Struct):
    shop: Shop
    reviewer: Agent


async def refund(flow: Flow[Deps], claim: Claim) -> str:
    shop = flow.deps.shop
    if not (await flow.ask("review", flow.deps.reviewer, claim, output=bool)).unwrap():
        return "Declined by the reviewer."
    try:
        if claim.dollars > 100 and not await flow.wait("manager", bool, timeout=3 * DAY):
            return "Declined by the manager."
    except TimeoutError:
        return "No manager answered in three days."

    await flow.run("book courier", shop.book_courier, claim.order)
    try:
        await flow.run("pay", shop.pay, claim.order, claim.dollars)
    except ActionError as error:
        if error.code == "OUTCOME_UNKNOWN" and await flow.run(
            "look up", shop.has_paid, claim.order, idempotent=True, retries=5
        ):
            return "Paid, as the bank confirmed after a crash."
        await flow.run("cancel courier", shop.cancel_courier, claim.order)
        return f"Not paid, so the courier is called off. {error.message}"
    return "Paid."


async def serve(day: str, folder: Path, model: str | None) -> None:
    deps = Deps(Shop(folder / "ledger.txt", crash=day == "tuesday"), reviewer(model))
    # A dead process holds a run that it had not yet parked until the lease runs out.
    async with Supervisor(store=f"sqlite:///{folder}/agents.db?lease=1") as s:
        s.host("refund", lambda id: Workflow(refund, deps=deps))
        for claim in CLAIMS:
            address = s.address("refund", f"order-{claim.order}")
            # Each process sends this. The key makes a repeat a handle to the first send.
            handle = address.send(claim, key="claim")
            if day == "monday":
                async for event in handle.events():
                    if isinstance(event, ActionStarted) and event.name == "manager":
                        print(f"Order {claim.order} waits for the manager.", flush=True)
                        break
                continue
            await handle.accepted()
            await address.signal("manager", True, key="decision")
            print(f"Order {claim.order}: {(await handle.result()).unwrap()}", flush=True)
        if day == "monday":
            os.kill(os.getpid(), signal.SIGKILL)


def reviewer(model: str | None) -> Agent:
    script = ScriptedModel(lambda request: '{"value": true}')
    return Agent(model or script, name="reviewer", system="Does this claim describe damaged goods?")


def main(model: str | None) -> None:
    reviewer(model)  # This checks the model's name.
    with tempfile.TemporaryDirectory() as folder:
        (ledger := Path(folder, "ledger.txt")).touch()
        for day in ("monday", "tuesday", "wednesday"):
            command = [sys.executable, __file__, *sys.argv[1:], "--day", day, "--folder", folder]
            ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
            print(f"{ended.stdout}The process ended with status {ended.returncode}.")
        print(f"The ledger:\n{ledger.read_text()}", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--day", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.day:
        logging.disable(logging.WARNING)  # Or the closed card is logged, with its traceback.
        asyncio.run(serve(options.day, options.folder, options.model))
    else:
        main(options.model)
