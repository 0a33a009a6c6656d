"""A request's body."""

from typing import Any

from retinue.messages.history import digest
from retinue.messages.specs import WEB_SEARCH, ProviderTool, ToolSpec
from retinue.messages.text import clean
from retinue.models.chat.dialect import Dialect
from retinue.models.chat.transcript import Transcript
from retinue.models.model import ModelOptions, ModelRequest
from retinue.models.openai.fields import TOOL_MODES, schema_fields
from retinue.models.protocols.codec import without_none


def encode_request(request: ModelRequest, dialect: Dialect) -> dict[str, Any]:
    request = dialect.abilities.with_schema_placed(request)
    system = [{"role": "system", "content": clean(request.system)}] if request.system else []
    transcript = digest(request.messages, dialect, lambda: Transcript(dialect))
    body = {
        "model": dialect.model,
        "messages": [*system, *transcript.messages()],
        "stream": True,
        **_settings(request.options, dialect),
    }
    if request.tools:
        body["tools"] = [_tool(spec, dialect) for spec in request.tools]
        if choice := request.options.tool_choice:
            body["tool_choice"] = _tool_choice(choice)
    if request.output_schema is not None:
        wanted = schema_fields(request.output_schema)
        body["response_format"] = {"type": "json_schema", "json_schema": wanted}
    return body


def _settings(options: ModelOptions, dialect: Dialect) -> dict[str, Any]:
    settings = {
        "stream_options": {"include_usage": True} if dialect.asks_for_usage else None,
        dialect.max_tokens_field: options.max_output_tokens,
        "temperature": dialect.abilities.temperature(options),
        **_reasoning(options.reasoning, dialect),
    }
    return without_none(settings)


def _reasoning(amount: str | int | None, dialect: Dialect) -> dict[str, Any]:
    if amount is not None and dialect.nested_reasoning:
        return {"reasoning": {"max_tokens" if isinstance(amount, int) else "effort": amount}}
    return {"reasoning_effort": dialect.abilities.effort(amount)}


def _tool(spec: ToolSpec | ProviderTool, dialect: Dialect) -> dict[str, Any]:
    if spec == WEB_SEARCH and dialect.search_tool:
        return {"type": dialect.search_tool}
    if isinstance(spec, ProviderTool):
        return {"type": spec.name, **spec.config}
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": function}


def _tool_choice(choice: str) -> object:
    if choice in TOOL_MODES:
        return choice
    return {"type": "function", "function": {"name": choice}}
