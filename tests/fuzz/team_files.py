"""A team file, loaded, hosted and asked, and its first request written in each protocol.

An input is the file's suffix on a line of its own, and then the file. The declared outcomes are
`INVALID_DEFINITION` from `Team.load`, or a team. A team can be hosted, and its turn gives a result
or, for a timeout or a budget in dollars, an abort or `INVALID_OPTIONS`.

The file sees no real module and no real variable, and a try to run or reach anything is a fault.
"""

import json
import logging
import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import yaml

from retinue import AgentAbortError, RetinueError, Supervisor, Team
from retinue.teams.team import roles_of
from retinue.testing import ScriptedModel
from tests.fuzz.outcomes import check_encodable
from tests.fuzz.providers import MODELS
from tests.fuzz.target import Target, run_virtually

_SUFFIXES = [b"yaml", b"toml", b"json"]
_VARIABLES = {"KEY": "sk-not-a-real-key", "HOST": "fuzz.invalid"}

_MODEL = {
    "name": "chat:small",
    "api_key": "${KEY}",
    "base_url": "http://${HOST}:${PORT:-80}/v1",
    "headers": {"x-team": "a"},
    "retries": 1,
    "timeout": 2.5,
    "price": {"input": 1, "output": 2},
}
_OUTPUT = {
    "type": "object",
    "properties": {
        "label": {"enum": ["yes", "no"]},
        "notes": {"type": "array", "items": {"type": "string", "pattern": "^a"}, "minItems": 1},
        "next": {"anyOf": [{"$ref": "#/$defs/step"}, {"const": None}]},
    },
    "required": ["label"],
    "$defs": {"step": {"properties": {"day": {"type": "string", "format": "date"}}}},
}
_DRAFT_7 = "http://json-schema.org/draft-07/schema#"  # which leaves `$defs` unchecked
_READER = {"description": "Reads.", "model": "ollama:small", "tools": ["read_file", "shop:lookup"]}
_AGENTS = [
    {"model": _MODEL, "system": "Lead.", "subagents": ["reader"], "budget": {"requests": 5}},
    {"model": "ollama:small", "output": _OUTPUT, "handoffs": ["reader"]},
    {"model": "ollama:small", "output": _OUTPUT | {"$schema": _DRAFT_7}},
    {
        "model": "ollama:small",
        "peers": ["reader"],
        "limits": {"max_steps": 3, "timeout": 60, "max_parallel_tools": 2},
        "options": {"temperature": 0.5, "reasoning": "low", "tool_choice": "auto", "extra": {}},
        "compaction": {"threshold_tokens": 1000, "model": "ollama:tiny", "summary_words": 50},
    },
    {
        "model": "ollama:small",
        "mcp": {
            "a": {"command": ["no-such-server"], "env": {"K": "${KEY}"}, "approval": ["pay"]},
            "b": {"url": "http://${HOST}/mcp", "headers": {"x": "y"}, "prefix": "b_", "timeout": 1},
        },
    },
    {"type": "claude-code", "cli_path": "no-such-program", "env": {"K": "v"}, "max_turns": 2},
]
_ALIASES = b"""\
%YAML 1.1
---
version: 1
agents:
  one: &base
    model: "ollama:small"
    system: |
      Two
      lines.
  two:
    <<: [*base]
    budget: {tokens: 1_000, usd: 1e3}  # a comment
"""


def target(name):
    seeds = [b"yaml\n" + _ALIASES, b"yaml\n" + _ALIASES.decode().encode("utf-16")]
    for lead in _AGENTS:
        team = {"version": 1, "agents": {"lead": lead, "reader": _READER}}
        texts = [
            f"json\n{json.dumps(team)}",
            f"yaml\n{json.dumps(team)}",
            f"yaml\n{yaml.safe_dump(team, sort_keys=False)}",
            f"toml\n{_toml(team)}",
        ]
        seeds += [text.encode() for text in texts]
    return Target(_run, seeds, b"\n", ["teams/*.py"])


def _toml(table, path=()):
    """Lists are written as JSON, which is TOML unless they hold a mapping."""
    lines = [f"[{'.'.join(map(json.dumps, path))}]"] if path else []
    for key, value in sorted(table.items(), key=lambda item: isinstance(item[1], dict)):
        if isinstance(value, dict):
            lines.append(_toml(value, (*path, key)))
        elif "{" not in (text := json.dumps(value)) or isinstance(value, str):
            lines.append(f'"{key}" = {text}')
    return "\n".join(lines)


def lookup(order: int) -> str:
    """Find an order."""
    return "Sent."


def _import_module(name):
    if name != "shop":
        raise ModuleNotFoundError(name)
    return SimpleNamespace(lookup=lookup, total=3)


@contextmanager
def sealed():
    tries = []

    def refuse(*args, **options):
        tries.append(args[1:2])  # an address, a port or a command
        raise PermissionError("the fuzzer allows no process and no connection")

    importer = SimpleNamespace(import_module=_import_module, invalidate_caches=lambda: None)
    with ExitStack() as stack:
        for name, stand_in in {
            "retinue.teams.resources.importlib": importer,
            "os.environ": _VARIABLES.copy(),
            "socket.getaddrinfo": refuse,
            "socket.socket.connect": refuse,
            "subprocess.Popen.__init__": refuse,
        }.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.object(logging.getLogger("retinue.encodings"), "disabled", True))
        yield
    assert not tries, tries


def _run(data):
    suffix, _, content = data.partition(b"\n")
    suffix = suffix if suffix in _SUFFIXES else _SUFFIXES[len(suffix) % len(_SUFFIXES)]
    with tempfile.TemporaryDirectory() as folder, sealed():
        path = Path(folder, f"team.{os.fsdecode(suffix)}")
        path.write_bytes(content)
        try:
            team = Team.load(path, folder=folder)
        except RetinueError as error:
            assert error.code == "INVALID_DEFINITION", error
            assert _VARIABLES["KEY"] not in error.message
            check_encodable(error.message, error.to_dict())
            return error.code
        members = [role.member for role in roles_of(team)]
        if any(member.mcp or member.type != "agent" for member in members):
            return "loaded"  # to go on would start their programs
        model = ScriptedModel(lambda request: '{"label": "yes", "notes": ["a"], "next": {}}')
        outcome = run_virtually(_ask, Team.load(path, model=model, folder=folder))
        for request in model.requests[:1]:
            check_encodable(*(each._codec.body(request) for each in MODELS.values()))
        return outcome


async def _ask(team):
    async with Supervisor() as s:
        team.host(s)
        try:
            result = await s.address(team.main, "1").ask("Hi")
        except RetinueError as error:
            if isinstance(error, AgentAbortError) or error.code == "INVALID_OPTIONS":
                return error.code
            raise
    check_encodable(result)
    return type(result).__name__
