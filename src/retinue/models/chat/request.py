"""A request's body."""

from typing import Any

from retinue.messages.history import digest
from retinue.messages.specs import ProviderTool, ToolSpec
from retinue.messages.text import clean
from retinue.models.chat.dialect import Dialect
from retinue.models.chat.transcript import Transcript
from retinue.models.model import ModelRequest
from retinue.models.options import ModelOptions
from retinue.models.wire.strict import strict_schema


def encode_request(request: ModelRequest, dialect: Dialect) -> dict[str, Any]:
    system = [{"role": "system", "content": clean(request.system)}] if request.system else []
    transcript = digest(request.messages, dialect, lambda: Transcript(dialect))
    body = {
        "model": dialect.model,
        "messages": [*system, *transcript.messages()],
        "stream": True,
        **_settings(request.options, dialect),
    }
    if request.tools:
        body["tools"] = [_tool(spec) for spec in request.tools]
        if choice := request.options.tool_choice:
            body["tool_choice"] = _tool_choice(choice)
    if request.output_schema is not None:
        body["response_format"] = _response_format(request.output_schema)
    return body


def _settings(options: ModelOptions, dialect: Dialect) -> dict[str, Any]:
    settings = {
        "stream_options": {"include_usage": True} if dialect.asks_for_usage else None,
        dialect.max_tokens_field: options.max_output_tokens,
        "temperature": options.temperature,
        **_reasoning(options.reasoning, dialect),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _reasoning(amount: str | int | None, dialect: Dialect) -> dict[str, Any]:
    if amount is not None and dialect.nested_reasoning:
        return {"reasoning": {"max_tokens" if isinstance(amount, int) else "effort": amount}}
    if isinstance(amount, int):  # the protocol has no budget of tokens, so take the nearest effort
        amount = "low" if amount <= 2048 else "medium" if amount <= 8192 else "high"
    return {"reasoning_effort": amount}


def _tool(spec: ToolSpec | ProviderTool) -> dict[str, Any]:
    if isinstance(spec, ProviderTool):
        return {"type": spec.name, **spec.config}
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": function}


def _tool_choice(choice: str) -> object:
    if choice in ("auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _response_format(schema: dict[str, Any]) -> dict[str, Any]:
    strict = strict_schema(schema)
    return {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": strict or schema, "strict": strict is not None},
    }
