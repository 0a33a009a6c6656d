import pytest

from retinue import RetinueError, Supervisor, Team, ToolResult
from retinue.testing import ScriptedModel, call

MODEL = "ollama:small"


def team_of(**agents):
    return {"version": 1, "agents": agents}


def mistake(source, **options):
    with pytest.raises(RetinueError) as caught:
        Team.load(source, **options)
    assert caught.value.code == "INVALID_DEFINITION"
    return caught.value


async def ask(team, input="Go.", approve=None, **options):
    async with Supervisor() as s:
        team.host(s, approve=approve)
        return await s.address(team.main, "1").ask(input, **options)


def results(turn):
    return [part for each in turn.messages for part in each.parts if isinstance(part, ToolResult)]


def user_of(folder, *calls):
    """A team whose one step makes these calls."""
    tools = list({each.name for each in calls})
    model = ScriptedModel([list(calls), "Done."])
    return Team.load(team_of(user={"tools": tools}), model=model, folder=folder)


async def use(folder, tool, /, **arguments):
    """The result of one approved call."""
    result = await ask(user_of(folder, call(tool, **arguments)), approve=lambda request: True)
    return results(result.turn)[0]
