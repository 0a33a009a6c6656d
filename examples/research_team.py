"""A lead answers a question by sending one reader to each document.

Only the readers' answers reach the lead, so its context stays small however long the documents.
Run it as it is for a scripted model, or add `--model ollama:qwen3` for a real one.
"""

import argparse

import trio

from retinue import Agent, Supervisor, ToolContext, ToolResult, ToolStarted, subagent
from retinue.models import Model, ModelRequest
from retinue.testing import ScriptedModel, call

LIBRARY = {
    "returns": "Returns are free for 30 days. Pack the item well and keep the receipt.",
    "shipping": "Delivery takes two days. We do not deliver on Sundays.",
}


async def read_document(name: str, ctx: ToolContext) -> str:
    """Return the text of a document."""
    return ctx.deps.get(name) or f"There is no such document. Try one of: {', '.join(ctx.deps)}."


async def main(model: Model | str) -> None:
    reader = Agent(model, name="reader", system="Answer in one sentence.", tools=[read_document])
    lead = Agent(
        model,
        name="lead",
        system=f"Send a reader to each document that you need: {', '.join(LIBRARY)}.",
        tools=[subagent(reader, description="Read one document and report on it.")],
        deps=LIBRARY,  # the readers inherit it
    )
    async with Supervisor() as s:
        handle = s.spawn(lead).send("How fast is delivery, and can I send an order back?")
        async for event in handle.events():
            if isinstance(event, ToolStarted):
                print(f"{'/'.join(event.path)} calls {event.call.name} {event.call.arguments}")
        result = await handle.result()

    print(result.response if result.ok else f"Failed: {result.error.message}")
    print(f"The team made {result.usage.requests} requests.")


def script(request: ModelRequest) -> object:
    last = request.messages[-1]
    results = [part.content for part in last.parts if isinstance(part, ToolResult)]
    if request.tools[0].name == "reader":
        return " ".join(results) or [call("reader", task=name) for name in LIBRARY]
    return results[0].partition(".")[0] + "." if results else call(read_document, name=last.text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ScriptedModel(script))
    trio.run(main, parser.parse_args().model)
