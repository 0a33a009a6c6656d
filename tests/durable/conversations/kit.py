"""An agent whose input says what its turn does, and whose answer says what it was shown."""

from retinue import Agent, Message, ModelFailure, Text
from retinue.testing import ScriptedModel, call


def said(*lines):
    """A history in which the user and the assistant take turns."""
    return [Message(("user", "assistant")[n % 2], (Text(line),)) for n, line in enumerate(lines)]


def texts(messages):
    return [message.text for message in messages if message.text]


def counting(id=None, gate=None, **options):
    """It answers with the number of messages that it sees. A long input has it compact."""

    def reply(request):
        text = request.messages[-1].text
        if text.startswith("fail"):
            return ModelFailure("refused", status=400)
        return call("hold") if text.startswith("hold") else f"saw {len(request.messages)}"

    async def summarise(messages):
        return said(f"summary of {len(messages)}")

    summarise.threshold_tokens = 2000
    tools = [gate.hold] if gate else []
    return Agent(ScriptedModel(reply), tools=tools, compactor=summarise, **options)


LONG = "long " * 3000


async def transcript(address, **options):
    return [(turn.status, *texts(turn.messages)) for turn in await address.turns(**options)]


async def listed(s, *kind, **filters):
    return [each.id async for each in s.conversations(*kind, **filters)]
