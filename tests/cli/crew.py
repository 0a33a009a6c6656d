"""A team for the command's tests. Its model does what the prompt says, in JSON.

`["a", {"call": "t", "x": 1}]` is one step: it says "a" and calls `t(x=1)`. `{"wait": "name"}` holds
the step until a file of that name exists. After its calls, the model repeats their results.
"""

import json
import threading
from pathlib import Path

import trio

from retinue import Agent, Later, ModelFailure, Text, ToolCall, ToolFatalError, Usage, tool
from retinue.models import Model, ModelResponse, Price
from retinue.teams import Team


class Puppet(Model):
    name = "puppet"
    price = Price(100, 100)

    async def respond(self, request, stream):
        stream.report_usage(Usage(input_tokens=10, output_tokens=5))
        last = request.messages[-1]
        if last.role == "tool":
            return await act(["Got: " + "; ".join(part.content for part in last.parts)], stream)
        if last.text.startswith("["):
            return await act(json.loads(last.text), stream)
        prompts = [each.text for each in request.messages if each.role == "user"]
        return await act([f"Heard {len(prompts)}: {last.text}"], stream)


async def act(step, stream):
    words, calls = "", []
    for item in step:
        match item:
            case str():
                stream.text(item)
                words += item
            case {"wait": name}:
                while not await trio.Path(name).exists():
                    await trio.sleep(0.05)
            case {"fail": message}:
                return ModelFailure(message)
            case {"call": name, **arguments}:
                calls += [ToolCall("", name, arguments)] * arguments.pop("times", 1)
    return ModelResponse([Text(words), *calls] if words else calls)


def script(*step):
    return json.dumps(step)


def command(line):
    return script({"call": "run_command", "command": line})


async def give_up() -> str:
    """End the turn."""
    raise ToolFatalError("The card is frozen.")


async def sign(document: str) -> Later:
    """Have a document signed."""
    with open("envelopes", "a") as envelopes:
        print(document, file=envelopes)
    return Later({"envelope": 7})


@tool(approval=True, approval_timeout=2)
async def bid() -> str:
    """Bid, if that is allowed in time."""
    return "bid"


TOOLS = ["read_file", "write_file", "run_command", "give_up", "ask_user", "sign", "bid"]
AGENTS = {
    "lead": {"tools": TOOLS, "subagents": ["helper"], "peers": ["critic"]},
    "helper": {"description": "Helps.", "tools": TOOLS},
    "critic": {"description": "Judges.", "tools": TOOLS},
}


def __getattr__(name):
    """`team` is loaded when asked for, so that its tools work in the test's folder."""
    if name != "team":
        raise AttributeError(name)
    return Team.load({"version": 1, "agents": AGENTS}, tools=[give_up, sign, bid], model=Puppet())


def hang() -> None:
    """Block a thread, which nothing can interrupt."""
    Path("hanging").touch()
    threading.Event().wait()


def solo():
    return Agent(Puppet(), tools=[hang])
