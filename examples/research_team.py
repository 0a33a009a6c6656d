"""A lead answers a question with one reader for each document, in parallel, on a $0.25 budget.

Only the readers' answers reach the lead, so its context stays small however long the documents.
Run it as it is for a scripted model, or add `--model anthropic:claude-haiku-4-5` for a real one.
A budget in dollars needs that model's price, so install `retinue[prices]` too.
"""

import argparse
import json

import trio

from retinue import Agent, Budget, Price, Supervisor, ToolContext, parallelize, subagent
from retinue.models import Model, ModelRequest
from retinue.testing import ScriptedModel, call

LIBRARY = {
    "shipping": "Delivery takes two days. We do not deliver on Sundays.",
    "returns": "Returns are free for 30 days. Pack the item well and keep the receipt.",
    "warranty": "Repairs are free for two years. Water damage is not covered.",
}


async def read_document(name: str, ctx: ToolContext) -> str:
    """Return the text of a document."""
    print(f"{'/'.join(ctx.path)} reads {name}")
    return ctx.deps.get(name) or f"There is no such document. Try one of: {', '.join(ctx.deps)}."


async def main(model: Model | str) -> None:
    reader = subagent(
        Agent(model, name="reader", system="Answer in one sentence.", tools=[read_document]),
        description="Read one document and report on it. Name the document in the task.",
        budget=Budget(usd=0.20),  # for all the readers together, so that the lead can still answer
    )
    lead = Agent(
        model,
        name="lead",
        system=f"Send a reader to each document that you need: {', '.join(LIBRARY)}.",
        tools=[parallelize(reader, max_concurrency=4)],
        deps=LIBRARY,  # the readers inherit it
        budget=Budget(usd=0.25),
    )
    async with Supervisor() as s:
        result = await s.spawn(lead).ask("When will my lamp come, and what if it breaks?")

    print(result.response if result.ok else f"Failed: {result.error.message}")
    if result.ok and result.stopped:
        print(f"The lead stopped early: {result.stopped}.")
    print(f"The team made {result.usage.requests} requests for ${result.usage.usd or 0:.4f}.")


def script(request: ModelRequest) -> object:
    last = request.messages[-1]
    if request.tools[0].name == "read_document":
        if not last.results:
            return call(read_document, name=last.text)
        return last.results[0].content.partition(".")[0] + "."
    if not last.results:
        return call("reader_batch", items=[{"task": name} for name in LIBRARY])
    return " ".join(item["result"] for item in json.loads(last.results[0].content))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ScriptedModel(script, price=Price(input=5, output=25)))
    trio.run(main, parser.parse_args().model)
