"""A writer revises a slogan until a critic accepts it. The critic remembers the earlier drafts.

Run it as it is for a scripted model, or add `--model anthropic:claude-haiku-4-5` for a real one.
"""

import argparse

import trio

from retinue import Agent, Budget, Supervisor, peer
from retinue.models import Model
from retinue.testing import ScriptedModel, call


async def main(model: Model | str) -> None:
    critic = Agent(
        model,
        name="critic",
        system="Name a slogan's worst fault in one sentence. Once that is fixed, say 'Accepted.'",
    )
    writer = Agent(
        model,
        name="writer",
        system="Show each draft to the critic. When one is accepted, reply with only that draft.",
        tools=[peer(critic, description="Review a draft.")],
        budget=Budget(requests=12),  # the critic's count too, so the two cannot argue for ever
    )
    async with Supervisor() as s:
        s.spawn(critic)  # a peer has a life and a history of its own
        result = await s.spawn(writer).ask("Write a slogan for a reading lamp.")

    for message in critic.messages:
        print(f"{'Writer' if message.role == 'user' else 'Critic'}: {message.text}")
    if not result.ok:
        print(f"Failed: {result.error.message}")
    elif result.stopped:
        print(f"They did not agree ({result.stopped}).")
    else:
        print(f"After {result.usage.requests} requests: {result.response}")


SCRIPT = [
    call("critic", task="A very good lamp for all your reading needs."),
    "It could be about any product.",
    call("critic", task="One more chapter."),
    "Accepted.",
    "One more chapter.",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ScriptedModel(SCRIPT))
    trio.run(main, parser.parse_args().model)
