"""A request's body."""

from typing import Any

from retinue.messages.history import digest
from retinue.messages.specs import WEB_SEARCH, ProviderTool, ToolSpec
from retinue.messages.text import clean
from retinue.models.anthropic.dialect import Dialect
from retinue.models.anthropic.schema import accepted_schema
from retinue.models.anthropic.thinking import settings
from retinue.models.anthropic.transcript import Transcript
from retinue.models.model import ModelRequest
from retinue.models.protocols.codec import asking_for_json

_SEARCH = {"type": "web_search_20250305"}  # later versions need a model that can run code
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def encode_request(request: ModelRequest, dialect: Dialect, cache: bool | str) -> dict[str, Any]:
    transcript = digest(request.messages, dialect.origin, lambda: Transcript(dialect.origin))
    tools = _tools(request, transcript)
    forced = tools.get("tool_choice", {}).get("type") in ("any", "tool")
    unthinking = transcript.began_unthinking
    body = {
        "model": dialect.model,
        "messages": transcript.messages(),
        "stream": True,
        **tools,
        **settings(request.options, dialect, forced=forced, began_unthinking=unthinking),
    }
    if transcript.container:
        body["container"] = transcript.container
    if request.system and request.system.strip():
        _instruct(body, clean(request.system))
    if forced and not dialect.takes_forced_call:
        _ask_for_call(body)
    if request.output_schema is not None:
        _ask_for_output(body, request, dialect)
    if cache:
        _mark_for_cache(body, cache)
    return body


def _tools(request: ModelRequest, transcript: Transcript) -> dict[str, Any]:
    specs, choice = request.tools, request.options.tool_choice
    if not specs:
        # A history with calls can be refused unless the request defines tools.
        specs = [ToolSpec(name, "Not available.", {"type": "object"}) for name in transcript.called]
        choice = "none"
    if not specs:
        return {}
    fields: dict[str, Any] = {"tools": [_tool(spec) for spec in specs]}
    if choice in _CHOICES:
        fields["tool_choice"] = {"type": _CHOICES[choice]}
    elif choice:
        fields["tool_choice"] = {"type": "tool", "name": choice}
    return fields


def _tool(spec: ToolSpec | ProviderTool) -> dict[str, Any]:
    if isinstance(spec, ProviderTool):
        return {
            "name": spec.name,
            **(_SEARCH if spec.name == WEB_SEARCH.name else {}),
            **spec.config,
        }
    return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}


def _instruct(body: dict[str, Any], text: str) -> None:
    body.setdefault("system", []).append({"type": "text", "text": text})


def _ask_for_call(body: dict[str, Any]) -> None:
    """A model that refuses to be forced can only be told."""
    name = body.pop("tool_choice").get("name")
    _instruct(body, f"Begin your reply by calling {f'the tool {name}' if name else 'a tool'}.")


def _ask_for_output(body: dict[str, Any], request: ModelRequest, dialect: Dialect) -> None:
    # Another vendor's server may hold a model to the schema so early that it cannot call a tool.
    sends_schema = dialect.enforces_schema or (dialect.takes_schema and "tools" not in body)
    accepted = accepted_schema(request.output_schema or {}) if sends_schema else None
    if accepted:
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": accepted}
    if not (accepted and dialect.enforces_schema):
        _instruct(body, asking_for_json(request))


def _mark_for_cache(body: dict[str, Any], cache: bool | str) -> None:
    """One mark follows the conversation's end. One keeps the start, which other agents share."""
    mark = {"type": "ephemeral"} if cache is True else {"type": "ephemeral", "ttl": cache}
    body["cache_control"] = mark
    own_tools = [tool for tool in body.get("tools", ()) if "type" not in tool]
    if start := body.get("system") or own_tools:
        start[-1]["cache_control"] = mark
