"""A stop button: clear an agent in the middle of a slow tool, then go on with the conversation.

Run it as it is for a scripted model, or add `--model ollama:qwen3` for a real one.
"""

import argparse

import trio

from retinue import Agent, AgentAbortError, Supervisor, ToolContext, ToolProgress
from retinue.models import Model
from retinue.testing import ScriptedModel, call


async def export_orders(year: int, ctx: ToolContext) -> str:
    """Export one year's orders to a file."""
    try:
        for month in range(1, 13):
            await trio.sleep(0.1)
            ctx.emit(month)
    finally:
        print("The export has cleaned up.")
    return f"orders-{year}.csv"


async def main(model: Model | str) -> None:
    async with Supervisor() as s:
        agent = s.spawn(Agent(model, tools=[export_orders]))
        handle = agent.send("Export the orders of 2024.")
        async for event in handle.events():
            if isinstance(event, ToolProgress):
                print(f"Exported month {event.progress}.")
                if event.progress == 2:
                    agent.clear("the user pressed stop")
        try:
            print((await handle.result()).unwrap())
        except AgentAbortError as error:
            print(f"{error.message}, after {error.usage.total_tokens} tokens.")

        # The call that was cut short has an error result, so the history is still valid.
        print((await agent.ask("Did the export finish?")).unwrap())


SCRIPT = [call(export_orders, year=2024), "No, it was stopped. Shall I start it again?"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ScriptedModel(SCRIPT))
    trio.run(main, parser.parse_args().model)
