"""A turn with built-in tools runs only where its folder and its team are the same."""

from contextlib import asynccontextmanager

import pytest
import trio

from retinue import ApprovalRequested, Supervisor, Team, TurnStarted
from retinue.testing import ScriptedModel, call
from tests.agents.kit import aborted
from tests.durable.kit import first, until

TEAM = "version: 1\nagents:\n  lead: {system: %s, tools: [write_file]}\n"


def reply(request):
    if request.messages[-1].results:
        return "done"
    return call("write_file", path=f"{request.messages[-1].text}.txt", content=request.system)


@pytest.fixture
def command(durable, tmp_path):
    @asynccontextmanager
    async def command(folder, file="team.yaml", system="first", approve="defer"):
        (home := tmp_path / folder).mkdir(exist_ok=True)
        (home / file).write_text(TEAM % system)
        with trio.fail_after(60):
            async with Supervisor(store=durable, drain_timeout=0) as s:
                team = Team.load(home / file, model=ScriptedModel(reply), folder=home)
                team.host(s, approve=approve)
                yield s

    return command


def written(tmp_path):
    return {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.glob("*/*.txt")}


async def approved(s):
    for request in await s.approvals():
        await s.decide(request.id, True)


@pytest.mark.parametrize("other", [("theirs",), ("ours", "other.yaml")], ids=["folder", "team"])
@pytest.mark.parametrize("is_sent_from_afar", [False, True])
async def test_a_stopped_turn_waits_for_its_own_place(
    command,
    durable,
    tmp_path,
    other,
    is_sent_from_afar,
):
    async with command("ours") as s, Supervisor(store=durable) as afar:
        handle = (afar if is_sent_from_afar else s).address("lead", "1").send("notes")
        await first(ApprovalRequested, handle)
    async with command(*other, system="other", approve=lambda request: True) as s:
        await approved(s)
        assert (await s.address("lead", "2").ask("own")).ok
        assert (await s.handle(handle.id)).state == "running"
    async with command("ours", system="edited") as s:
        assert (await (await s.handle(handle.id)).result()).ok
    assert written(tmp_path) == {"ours/notes.txt": "first", f"{other[0]}/own.txt": "other"}


async def test_two_commands_at_once_each_run_their_own_sends(command, tmp_path):
    def yes(request):
        return True

    async with command("a", approve=yes) as a, command("b", approve=yes) as b:
        handles = [
            s.address("lead", str(n % 3)).send(f"{name}{n}")
            for n in range(6)
            for name, s in (("a", a), ("b", b))
        ]
        assert all([(await handle.result()).ok for handle in handles])
    assert set(written(tmp_path)) == {f"{name}/{name}{n}.txt" for name in "ab" for n in range(6)}


async def test_another_place_says_what_a_conversation_waits_for_and_can_clear_it(
    command, tmp_path, caplog
):
    async with command("ours") as s:
        stopped = s.address("lead", "1").send("notes")
        await first(ApprovalRequested, stopped)
    async with command("theirs", approve=lambda request: True) as s:
        address = s.address("lead", "1")
        behind = address.send("own")
        await approved(s)  # Until then the turn is parked, and waits for a person alone.
        await until(lambda: f"team.yaml in {tmp_path / 'ours'}" in caplog.text)
        (found := await s.handle(stopped.id)).cancel()
        await aborted(found)
        assert (await behind.result()).ok
    assert written(tmp_path) == {"theirs/own.txt": "first"}


async def stopped_with_no_built_in_tools(durable, file):
    file.parent.mkdir(exist_ok=True)
    file.write_text("version: 1\nagents:\n  lead: {system: plain}\n")
    async with Supervisor(store=durable, drain_timeout=0) as s:
        Team.load(file, model=ScriptedModel(lambda _: trio.sleep_forever())).host(s)
        handle = s.address("lead", "1").send("notes")
        await first(TurnStarted, handle)
    return handle.id


async def test_a_team_with_no_built_in_tools_does_not_lose_a_turn_to_one_that_has_them(
    command, durable, tmp_path, caplog
):
    handle_id = await stopped_with_no_built_in_tools(durable, file := tmp_path / "ours/team.yaml")
    async with command("theirs", approve=lambda request: True) as s:
        assert (await s.address("lead", "2").ask("own")).ok
        assert (await s.handle(handle_id)).state == "running"
    assert f"{file} in no folder" in caplog.text
    async with Supervisor(store=durable) as s:
        moved = file.rename(tmp_path / "moved.yaml")
        Team.load(moved, model=ScriptedModel(["plain"])).host(s)
        assert (await (await s.handle(handle_id)).result()).unwrap() == "plain"
    assert written(tmp_path) == {"theirs/own.txt": "first"}


async def test_a_team_that_gains_built_in_tools_keeps_its_turns(command, durable, tmp_path):
    handle_id = await stopped_with_no_built_in_tools(durable, tmp_path / "ours/team.yaml")
    async with command("ours", approve=lambda request: True) as s:
        assert (await (await s.handle(handle_id)).result()).ok
    assert written(tmp_path) == {"ours/notes.txt": "first"}
