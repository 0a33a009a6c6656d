"""What `mypy --strict` makes of a user's program."""

import subprocess
import sys

# Under --strict an ignore that hides nothing is an error, so each one marks a use that must fail.
PROGRAM = """
from typing import assert_type

import msgspec

from retinue import Address, Agent, Message, Supervisor, generate, peer, stream


class City(msgspec.Struct):
    name: str


async def main(agent: Agent) -> None:
    result = await agent.ask("?", output=City)
    result.response  # type: ignore[union-attr]
    if result.ok:
        assert_type(result.response, City)
        result.response.mayor  # type: ignore[attr-defined]
    else:
        assert_type(result.error.message, str)
        result.response  # type: ignore[attr-defined]

    if (sent := await agent.send("?", output=City).result()).ok:
        assert_type(sent.response, City)
    if (generated := await generate("chat:m", "?", output=City)).ok:
        assert_type(generated.response, City)
    async with stream("chat:m", "?", output=City) as handle:
        if (streamed := await handle.result()).ok:
            assert_type(streamed.response, City)

    assert_type((await agent.ask("?", output=City)).unwrap(), City)
    assert_type((await agent.ask("?", output=list[City])).unwrap(), list[City])
    assert_type((await agent.ask("?")).unwrap(), str)
    agent.send("?", contxt={})  # type: ignore[call-overload]


async def hosted(s: Supervisor) -> None:
    async def make(id: str) -> Agent:
        return Agent("chat:m")

    s.host("a", make)
    s.host("b", lambda id: Agent("chat:m", tools=[peer(s.address("a", id), description="?")]))
    s.host("c", Agent("chat:m"))  # type: ignore[arg-type]
    address: Address = s.address("a", "1")
    handle = address.send("?", output=City, key="k", context={"who": 7})
    assert_type((await handle.result()).unwrap(), City)
    assert_type((await (await s.handle(handle.id, output=City)).result()).unwrap(), City)
    assert_type((await address.ask("?", output=list[City])).unwrap(), list[City])
    assert_type((await address.ask("?", key="k")).unwrap(), str)
    assert_type(await address.history(), tuple[Message, ...])
    address.send("?", key=7)  # type: ignore[call-overload]
"""


def test_the_output_type_is_inferred_and_a_wrong_use_is_an_error(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
