"""The file tools and `run_command`."""

import pytest

from retinue import Supervisor
from retinue.teams import Team
from retinue.testing import ScriptedModel, call
from tests.agents.kit import results
from tests.limits.kit import MIB

NUL = "\0"


@pytest.fixture
def use(tmp_path):
    async def use(name, **arguments):
        model = ScriptedModel([call(name, **arguments), "done"])
        definition = {"version": 1, "agents": {"lead": {"tools": [name]}}}
        async with Supervisor() as s:
            Team.load(definition, model=model, folder=tmp_path).host(s, approve=lambda _: True)
            result = await s.address("lead", "1").ask("Go")
        assert result.response == "done"
        return results(result.turn.messages)[0].content

    return use


async def test_a_file_that_is_read_has_32_mib(use, tmp_path):
    lines = (b"x" * 63 + b"\n") * (32 * MIB // 64)
    (tmp_path / "a").write_bytes(lines)
    assert await use("read_file", path="a", from_line=524_288) == f"524288\t{'x' * 63}"
    (tmp_path / "a").write_bytes(lines + b"x")
    assert "larger than the limit of 32 MiB" in await use("read_file", path="a")


async def test_a_file_that_is_edited_may_grow_to_32_mib(use, tmp_path):
    (path := tmp_path / "a").write_bytes(b"x" * (32 * MIB - 2) + b"y")
    assert "Changed 1 place" in await use("edit_file", path="a", old="y", new="yz")
    assert "limit of 32 MiB" in await use("edit_file", path="a", old="z", new="zz")
    assert path.read_bytes() == b"x" * (32 * MIB - 2) + b"yz"


async def test_a_page_has_30_000_characters_and_the_next_has_the_rest(use, tmp_path):
    line = "x" * (30_000 - len("1\t"))
    (tmp_path / "a").write_text(line)
    assert await use("read_file", path="a") == f"1\t{line}"
    (tmp_path / "a").write_text(f"{line}y")
    assert (
        await use("read_file", path="a") == f"1\t{line}\n[There is more. Call again with page=2.]"
    )
    assert await use("read_file", path="a", page=2) == "y"


async def test_a_commands_output_has_30_000_characters(use):
    def output(size):
        return use("run_command", command=f"head -c {size} /dev/zero")

    assert await output(30_000) == f"{NUL * 30_000}\n[Exit status 0.]"
    for size in (30_001, 300 * MIB):  # the second is more than the cap on memory
        start, note, end, status = (await output(size)).split("\n")
        assert (start, end, status) == (NUL * 15_000, NUL * 15_000, "[Exit status 0.]")
        assert f"Cut from {size:,} bytes. For all of it, send it to a file" in note


async def test_a_commands_timeout_may_be_3_600_seconds(use):
    assert await use("run_command", command="true", timeout=3600) == "[Exit status 0.]"
    assert "<= 3600" in await use("run_command", command="true", timeout=3601)
