"""The team in the picture. A model this small calls a tool only after it has seen that done."""

import os

import trio

from retinue import Agent, Message, ModelOptions, Text, ToolCall, ToolResult, subagent
from retinue.models import ChatCompletions, Price

OPTIONS = ModelOptions(temperature=0, max_output_tokens=200, extra={"parallel_tool_calls": True})
PRICE = Price(1, 5)  # made up, since a local model has none
SECONDS = {"lima.txt": 20}  # one slow read, so that a frame shows a tool at work
SEEN = [{"rome": 4, "kyiv": 27, "doha": 9}, {"bern": 15, "baku": 2, "riga": 40}]


async def read_file(path: str) -> str:
    """Read a text file."""
    await trio.sleep(SECONDS.get(path, 0))
    return (await trio.Path(trio.Path(path).name).read_text()).strip()


def fact(city, lamps):
    return f"{city.title()} has {lamps} lamps."


def example(prompt, tool, results, answer):
    """One earlier turn. `results` has the arguments and the result of each call."""
    calls = [(f"{prompt}{n}", *each) for n, each in enumerate(results)]
    yield Message("user", (Text(prompt),))
    yield Message("assistant", tuple(ToolCall(id, tool, given) for id, given, _ in calls))
    yield Message("tool", tuple(ToolResult(id, tool, result) for id, _, result in calls))
    yield Message("assistant", (Text(answer),))


def lead():
    model = ChatCompletions("local", base_url=f"{os.environ['SERVER']}/v1", api_key="", price=PRICE)
    reading, leading = [], []
    for shops in SEEN:
        tasks = [({"task": f"Read {city}.txt"}, fact(city, n)) for city, n in shops.items()]
        prompt = "Count the lamps in {}.txt, {}.txt and {}.txt".format(*shops)
        leading += example(prompt, "reader", tasks, " ".join(said for _, said in tasks))
        city, lamps = next(iter(shops.items()))
        read = [({"path": f"{city}.txt"}, fact(city, lamps))]
        reading += example(f"Read {city}.txt", "read_file", read, fact(city, lamps))
    reader = Agent(model, name="reader", tools=[read_file], options=OPTIONS, history=reading)
    tools = [subagent(reader, description="Read one file.")]
    return Agent(model, tools=tools, options=OPTIONS, history=leading)
