"""What Claude Code writes, played by a stand-in for its process that lives in memory.

An input is a line of settings as JSON, and then the program's output. A blank line is a pause, in
which its requests get their answers. The declared outcomes are `Ok`, `Err` with a `ParseFailure`,
`ProcessError` (a `ResultError` is one) and, if the settings ask for an abort, `AgentAbortError`.
After any of them the agent has not crashed, and a sound program can take the next turn.
"""

import json
import sys
from contextlib import suppress
from unittest.mock import patch

import msgspec
import trio
import trio.testing

from retinue import AgentAbortError, Budget, Hooks, ProcessError, Supervisor, tool
from retinue.claude_code import ClaudeCode
from tests.claude_code.scripts import OPENING, TURN, hears, result, writes
from tests.fuzz.outcomes import check_encodable, check_history, check_usage
from tests.fuzz.target import SHARED, Target, run_virtually


class Settings(msgspec.Struct):
    output: bool = False
    budget: bool = False
    abort: bool = False


class Sum(msgspec.Struct):
    total: int


def target(name):
    scripts = 3 * [OPENING + TURN, OPENING + _calling()]  # These alone meet every setting.
    for path in sorted(SHARED.glob("claude-cli/*.jsonl")):
        text = path.read_text().replace("mcp__calc__", "mcp__retinue__")
        scripts.append([*map(json.loads, text.replace('"req_1"', '"hello"').splitlines())])
    seeds = [
        msgspec.json.encode(Settings(n % 3 == 2, n % 4 == 1, n % 5 == 4)) + b"\n" + _output(script)
        for n, script in enumerate(scripts)
    ]
    sources = ["agent", "frames", "run", "transcript"]
    return Target(_run, seeds, b"\n", [f"claude_code/{source}.py" for source in sources])


def _calling():
    arguments = {"a": 2, "b": 3}
    call = {"type": "tool_use", "id": "t1", "name": "mcp__retinue__add", "input": arguments}
    params = {"name": "add", "arguments": arguments, "_meta": {"claudecode/toolUseId": "t1"}}
    asked = {"subtype": "mcp_message", "message": {"method": "tools/call", "params": params}}
    permit = {"subtype": "can_use_tool", "tool_name": "Bash", "input": {}, "tool_use_id": "t2"}
    image = {"source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
    return [
        writes("assistant", message={"id": "m1", "content": [call, call | {"id": "t2"}]}),
        writes("control_request", request_id="r1", request=asked),
        writes("control_request", request_id="r2", request=permit),
        hears("control_response"),
        writes("user", message={"content": [{"tool_use_id": "t2", "content": [image]}]}),
        result(model_usage_since_last_result={"small": {"inputTokens": 7, "costUSD": 0.5}}),
    ]


def _output(script):
    lines = []
    for entry in script:
        frame = entry["frame"] if entry.get("dir") == "out" else None
        if frame and frame["type"] == "control_response":  # whose lists of features are not read
            frame = frame | {"response": frame["response"] | {"response": {}}}
        lines.append(json.dumps(frame).encode() if frame else b"")
    return b"\n".join(lines)


class Program:
    """As much of a `trio.Process` as Retinue uses. It is its own stdout."""

    pid = None

    def __init__(self, output):
        self.returncode = None
        self.stdout = self
        self.stdin = trio.testing.MemorySendStream(close_hook=self.kill)
        self.stderr = trio.testing.MemoryReceiveStream()
        self._lines = output.split(b"\n")[::-1]
        self._greeting = None

    async def receive_some(self):
        if self._greeting is None:
            greeting = await self.stdin.get_data()
            self._greeting = greeting and json.loads(greeting.splitlines()[0])["request_id"]
        if not self._lines or self.returncode is not None:
            self.kill()
            return b""
        line = self._lines.pop()
        await trio.sleep(0 if line else 0.1)
        return line.replace(b'"hello"', f'"{self._greeting}"'.encode()) + b"\n"

    async def aclose(self):
        pass

    async def wait(self):
        self.kill()

    def kill(self):
        self.returncode = 1
        self.stderr.put_eof()

    terminate = kill


def _run(data):
    first, _, output = data.partition(b"\n")
    settings, programs = Settings(), []
    with suppress(ValueError, RecursionError):
        settings = msgspec.json.decode(first, type=Settings)

    async def open_process(command, **options):
        assert "\0" not in "".join(command), "no such command can be started"
        programs.append(Program(_SOUND if programs else output))
        return programs[-1]

    with (
        patch("trio.lowlevel.open_process", open_process),
        patch("retinue.keeper.end_descendants", lambda *_, **__: ()),
    ):
        return run_virtually(_converse, settings, programs)


_SOUND = _output([*OPENING[1:], result()])


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def _converse(settings, programs):
    events = []
    hooks = Hooks(approve=lambda request: len(request.arguments) % 2 == 0)
    async with Supervisor(on_event=events.append) as s:
        agent = ClaudeCode(cli_path=sys.executable, inherit_env=False, tools=[add], hooks=hooks)
        outcome = await _turn(s.spawn(agent), settings)
        if programs[0].returncode is None:
            await _turn(agent, Settings())
        programs[-1].kill()
        assert (await agent.ask("Go on")).ok
        check_history(agent.messages)
        check_encodable(events)
        assert s.tree().children[0].restarts == 0
    return outcome


async def _turn(agent, settings):
    budget = Budget(requests=1, tool_calls=1, usd=1) if settings.budget else None
    handle = agent.send("Hi", output=Sum if settings.output else None, budget=budget)
    if settings.abort:
        await trio.sleep(0.25)
        handle.cancel()
    try:
        answer = await handle.result()
    except (ProcessError, AgentAbortError) as error:
        assert settings.abort or isinstance(error, ProcessError)
        check_encodable(error.to_dict())
        return type(error).__name__
    finally:
        check_usage(handle.usage)
    assert answer.ok or answer.error.kind == "parse"
    return type(answer).__name__
