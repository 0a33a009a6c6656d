"""Sort support tickets, all at once, into a type of your own.

Run it as it is for a scripted model, or add `--model ollama:qwen3` for a real one.
"""

import argparse
from typing import Literal

import msgspec
import trio

from retinue import Agent, Instruct, Supervisor
from retinue.models import Model, ModelRequest
from retinue.testing import ScriptedModel

TICKETS = [
    "I was charged twice this month.",
    "The app crashes at login, and nobody here can work.",
    "Could you add a dark theme?",
]


class Triage(msgspec.Struct):
    team: Literal["billing", "engineering", "product"]
    urgent: bool


async def main(model: Model | str) -> None:
    async with Supervisor() as s:
        handles = []
        for ticket in TICKETS:
            # An agent is one conversation and takes one turn at a time, so each ticket gets one.
            agent = s.spawn(Agent(model, system="You sort support tickets."))
            prompt = Instruct("Sort this ticket: {{ticket}}", inputs={"ticket": ticket})
            handles.append(agent.send(prompt, output=Triage))

        for ticket, handle in zip(TICKETS, handles, strict=True):
            result = await handle.result()
            if result.ok:
                print(f"{result.response.team}{' (urgent)' * result.response.urgent}: {ticket}")
            else:
                print(f"not sorted: {ticket} ({result.error.message})")


def script(request: ModelRequest) -> Triage:
    prompt = request.messages[-1].text
    if "crashes" in prompt:
        return Triage("engineering", urgent=True)
    return Triage("billing" if "charged" in prompt else "product", urgent=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ScriptedModel(script))
    trio.run(main, parser.parse_args().model)
