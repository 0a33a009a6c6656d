import shutil

import anyio
import pytest

from retinue import AgentAbortError, Supervisor
from retinue.testing import call
from tests.claude_code.real import running_in
from tests.support.hosts import on_both_hosts
from tests.support.needs import missing, posix_only
from tests.teams.kit import use, user_of

pytestmark = posix_only("a shell and process groups")


async def test_a_command_runs_in_the_folder_with_no_input_and_no_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k")
    monkeypatch.setenv("COLOUR", "red")
    command = 'cat; pwd; echo "$SHOP_API_KEY$COLOUR" >&2; exit 3'
    result = await use(tmp_path, "run_command", command=command)
    assert result.content == f"{tmp_path}\nred\n[Exit status 3.]"


async def test_long_output_keeps_its_start_and_end(tmp_path):
    content = (await use(tmp_path, "run_command", command="seq 500000")).content
    assert len(content) < 30_200
    assert content.startswith("1\n2\n")
    assert "[Cut from 3,388,895 bytes." in content
    assert content.endswith("\n500000\n[Exit status 0.]")


@pytest.mark.parametrize(
    ("command", "timeout", "status"),
    [("sleep 100 &", 60, "[Exit status 0.]"), ("sleep 100 & sleep 100", 0.1, "timeout of 0.1")],
)
async def test_nothing_of_a_command_outlives_it(tmp_path, command, timeout, status):
    assert status in (await use(tmp_path, "run_command", command=command, timeout=timeout)).content
    assert running_in(tmp_path) == {}


@on_both_hosts
async def test_a_cancel_lets_the_group_clean_up_and_then_kills_what_is_deaf(tmp_path):
    tidy = "trap 'sleep 0.1; touch tidied; exit' TERM; touch a; while :; do sleep 1; done"
    deaf = "trap '' TERM; touch b; sleep 100"
    team = user_of(tmp_path, call("run_command", command=f"({tidy}) & ({deaf}) & wait"))
    async with Supervisor() as s:
        team.host(s, approve=lambda request: True)
        handle = s.address(team.main, "1").send("Go.")
        while len(list(tmp_path.iterdir())) < 2:
            await anyio.sleep(0.01)
        handle.cancel()
        with pytest.raises(AgentAbortError):
            await handle.result()
        assert running_in(tmp_path) == {}
    assert (tmp_path / "tidied").exists()


async def test_git_keeps_its_settings_but_for_one_that_is_a_secret(tmp_path, monkeypatch):
    if not shutil.which("git"):
        missing("needs git")
    settings = [("http.extraHeader", "Authorization: Basic bWFkZTp1cA=="), ("shop.colour", "red")]
    monkeypatch.setenv("GIT_CONFIG_COUNT", "2")
    for number, (key, value) in enumerate(settings):
        monkeypatch.setenv(f"GIT_CONFIG_KEY_{number}", key)
        monkeypatch.setenv(f"GIT_CONFIG_VALUE_{number}", value)
    command = "git config http.extraHeader; git config shop.colour"
    assert (await use(tmp_path, "run_command", command=command)).content == "red\n[Exit status 0.]"
