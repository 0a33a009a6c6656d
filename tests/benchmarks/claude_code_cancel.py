"""From a cancel to a settled turn while Claude Code runs `sleep 100`, beside the official SDK.

Run `python -m tests.benchmarks.claude_code_cancel` on Linux. Both drive the program in the SDK's
wheel against one mock of the API, in alternate rounds, each with a process that stays up.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import trio
from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient

from retinue import AgentAbortError, Supervisor
from retinue.claude_code import ClaudeCode
from tests.claude_code.real import options, running_in, says
from tests.support.server import serve

ROUNDS = 30


def sleeping(folder):
    return "sleep" in running_in(folder).values()


async def measure(folder, cancel):
    """Milliseconds until it settles, whether the command still ran then, and until it is gone."""
    while not sleeping(folder):
        await trio.sleep(0.02)
    await trio.sleep(0.2)
    began = time.perf_counter()
    await cancel()
    settled = gone = time.perf_counter()
    outlived = sleeping(folder)
    while sleeping(folder):
        await trio.sleep(0.001)
        gone = time.perf_counter()
    return 1000 * (settled - began), outlived, 1000 * (gone - began)


async def ours(agent, folder):
    handle = agent.send("Sleep")

    async def cancel():
        handle.cancel()
        try:
            await handle.result()
        except AgentAbortError:
            return
        raise AssertionError("The turn was not aborted.")

    return await measure(folder, cancel)


async def theirs(client, folder):
    await client.query("Sleep")

    async def cancel():
        await client.interrupt()
        messages = [message async for message in client.receive_response()]
        assert messages[-1].is_error

    return await measure(folder, cancel)


def report(name, rounds):
    settled, outlived, gone = zip(*rounds, strict=True)
    print(
        f"{name}: settled in {statistics.median(settled):.1f} ms (worst {max(settled):.1f}), "
        f"command gone in {statistics.median(gone):.1f} ms, "
        f"still running when settled in {sum(outlived)} of {len(rounds)}"
    )


async def main(home):
    async with serve(says(("Bash", {"command": "sleep 100"}))) as api, Supervisor() as s:
        settings = options(home, api) | {"allowed_tools": ["Bash"]}
        agent = s.spawn(ClaudeCode(**settings))
        shared = {
            key: settings[key] for key in ("cli_path", "cwd", "env", "model", "allowed_tools")
        }
        official = ClaudeAgentOptions(
            **shared, permission_mode="default", setting_sources=[], include_partial_messages=True
        )
        async with ClaudeSDKClient(official) as client:
            folder = settings["cwd"]
            rounds = [
                (await ours(agent, folder), await theirs(client, folder)) for _ in range(ROUNDS)
            ]
    report("Retinue", [pair[0] for pair in rounds])
    report("Official SDK", [pair[1] for pair in rounds])


if __name__ == "__main__":
    os.environ.clear()  # the SDK passes the whole environment on
    with tempfile.TemporaryDirectory() as home:
        os.environ["HOME"] = home
        trio.run(main, Path(home))
