"""A lead agent gives a coding task to Claude Code, and tells its failures apart by their fields.

This runs your `claude`, at your cost, and lets it edit files in the folder that you name. The lead
is scripted, unless you add `--model ollama:qwen3` or the like.
"""

import argparse
from pathlib import Path

import trio

from retinue import Agent, ResultError, Supervisor, ToolFatalError
from retinue.claude_code import ClaudeCode
from retinue.models import Model, ModelRequest
from retinue.testing import ScriptedModel, call


async def main(model: Model | str, folder: Path) -> None:
    coder = ClaudeCode(
        name="coder",
        cwd=folder,
        builtin_tools=["Read", "Write", "Edit"],
        permission_mode="acceptEdits",
        max_turns=10,
    )

    # `peer(coder, description=...)` would do, but this tool decides what each failure means.
    async def write_code(task: str) -> str:
        """Have a programmer do one task in the project."""
        try:
            return (await coder.ask(task)).unwrap()
        except ResultError as error:
            if error.subtype == "error_max_turns":
                return "It ran out of turns. Give it a smaller task."
            if error.api_error_status == 401:
                raise ToolFatalError("Claude Code is not logged in.") from error
            raise  # the lead sees an error result, and decides

    async with Supervisor() as s:
        s.spawn(coder)
        lead = s.spawn(Agent(model, name="lead", tools=[write_code]))
        result = await lead.ask("Get fizzbuzz.py written.")
        print(result.unwrap())
        print(f"The team spent ${result.usage.usd or 0:.4f}.")


def script(request: ModelRequest) -> object:
    if results := request.messages[-1].results:
        return f"The coder says: {results[0].content}"
    return call("write_code", task="Write fizzbuzz.py, for the numbers 1 to 100.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=ScriptedModel(script))
    arguments = parser.parse_args()
    trio.run(main, arguments.model, arguments.folder)
