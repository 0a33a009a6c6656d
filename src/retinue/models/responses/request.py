"""A request's body."""

from collections.abc import Sequence
from typing import Any

from retinue.messages.history import digest
from retinue.messages.specs import ProviderTool, ToolSpec
from retinue.messages.text import clean
from retinue.models.model import ModelRequest
from retinue.models.openai.fields import TOOL_MODES, Abilities, schema_fields
from retinue.models.protocols.codec import without_none
from retinue.models.responses.transcript import Transcript

# The server stores nothing, so the model remembers only the results that we hold and send back.
_RESULTS = {
    "code_interpreter": "code_interpreter_call.outputs",
    "file_search": "file_search_call.results",
}


def encode_request(
    request: ModelRequest, model: str, origin: str, abilities: Abilities
) -> dict[str, Any]:
    request = abilities.with_schema_placed(request)
    options, tools = request.options, request.tools
    may_reason = abilities.reasons is not False
    effort = abilities.effort(options.reasoning)
    reasons = bool(effort or abilities.reasons)
    transcript = digest(
        request.messages, (origin, may_reason), lambda: Transcript(origin, may_reason)
    )
    body: dict[str, Any] = {
        "model": model,
        "instructions": clean(request.system) if request.system else None,
        "input": transcript.input.items(),
        "stream": True,
        "store": False,
        "include": _included(tools, reasons) or None,
        "max_output_tokens": options.max_output_tokens,
        "temperature": abilities.temperature(options),
        "reasoning": effort and _reasoning(effort),
    }
    if tools:
        body["tools"] = [_tool(spec) for spec in tools]
        body["tool_choice"] = _tool_choice(options.tool_choice, tools)
    if request.output_schema is not None:
        body["text"] = {"format": {"type": "json_schema", **schema_fields(request.output_schema)}}
    return without_none(body)


def _included(tools: Sequence[ToolSpec | ProviderTool], reasons: bool) -> list[str]:
    hosted = _hosted(tools)
    results = [field for name, field in _RESULTS.items() if name in hosted]
    return ["reasoning.encrypted_content", *results] if reasons else results


def _hosted(tools: Sequence[ToolSpec | ProviderTool]) -> set[str]:
    return {spec.name for spec in tools if isinstance(spec, ProviderTool)}


def _reasoning(effort: str) -> dict[str, str]:
    """Summaries are not a default, because OpenAI refuses them to unverified organisations."""
    return {"effort": effort} if effort == "none" else {"effort": effort, "summary": "auto"}


def _tool(spec: ToolSpec | ProviderTool) -> dict[str, Any]:
    if isinstance(spec, ProviderTool):
        return {"type": spec.name, **spec.config}
    return {
        "type": "function",
        "name": spec.name,
        "description": spec.description,
        "parameters": spec.parameters,
        "strict": False,  # the default is strict, which makes every optional argument required
    }


def _tool_choice(choice: str | None, tools: Sequence[ToolSpec | ProviderTool]) -> object:
    if not choice or choice in TOOL_MODES:
        return choice or None
    if choice in _hosted(tools):
        return {"type": "allowed_tools", "mode": "required", "tools": [{"type": choice}]}
    return {"type": "function", "name": choice}
