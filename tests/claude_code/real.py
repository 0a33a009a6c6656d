"""The real program, from the SDK's wheel, cut off from everything but a mock of the API."""

import importlib.util
import itertools
import json
import os
from contextlib import suppress
from pathlib import Path

from tests.support.needs import missing
from tests.support.server import sse

_serials = itertools.count()


def program():
    spec = importlib.util.find_spec("claude_agent_sdk")
    path = spec and Path(spec.origin).parent / "_bundled" / "claude"
    if not (path and path.exists()):
        missing("needs the program inside the claude-agent-sdk wheel")
    return path


def options(home, server):
    (home / "project").mkdir(exist_ok=True)
    env = {
        "PATH": "/usr/bin:/bin",
        "HOME": str(home),
        "TMPDIR": str(home),
        "CLAUDE_CONFIG_DIR": str(home / ".claude"),
        "ANTHROPIC_API_KEY": "sk-ant-dummy",
        "ANTHROPIC_BASE_URL": server.url,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_ERROR_REPORTING": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    fixed = {"inherit_env": False, "model": "sonnet", "system": "You are a test agent."}
    return {"cli_path": program(), "cwd": home / "project", "env": env, **fixed}


def says(*blocks, stall=False):
    """One reply, of 1,000 tokens in and 20 out. A block is text, or a (tool, arguments) pair."""

    def reply(request):
        usage = {"input_tokens": 1000, "output_tokens": 1}
        message = {"id": f"msg_{next(_serials)}", "type": "message", "role": "assistant"}
        message |= {"model": request.json["model"], "content": [], "usage": usage}
        events = [{"type": "message_start", "message": message}]
        for index, block in enumerate(blocks):
            events += [event | {"index": index} for event in _block_events(block)]
        reason = "end_turn" if isinstance(blocks[-1], str) else "tool_use"
        end = {"delta": {"stop_reason": reason}, "usage": {"output_tokens": 20}}
        ending = [{"type": "message_delta", **end}, {"type": "message_stop"}]
        events = events[:-1] if stall else events + ending
        return sse(*[(e["type"], e) for e in events], then="stall" if stall else "end")

    return reply


def _block_events(block):
    if isinstance(block, str):
        start, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block}
    else:
        start = {"type": "tool_use", "id": f"toolu_{next(_serials)}", "name": block[0], "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block[1])}
    return [
        {"type": "content_block_start", "content_block": start},
        {"type": "content_block_delta", "delta": delta},
        {"type": "content_block_stop"},
    ]


def running_in(folder):
    """The ids and names of the processes that work in a test's own folder."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if os.readlink(process / "cwd") == str(folder):
                found[int(process.name)] = (process / "comm").read_text().strip()
    return found
