"""A request's body."""

from typing import Any

from retinue.messages.history import digest
from retinue.messages.specs import WEB_SEARCH, ProviderTool, ToolSpec
from retinue.messages.text import clean
from retinue.models.gemini.dialect import Dialect
from retinue.models.gemini.schema import adapt_schema
from retinue.models.gemini.thinking import thinking_config
from retinue.models.gemini.transcript import Transcript
from retinue.models.model import ModelOptions, ModelRequest
from retinue.models.protocols.codec import asking_for_json, without_none


def encode_request(request: ModelRequest, dialect: Dialect) -> dict[str, Any]:
    transcript = digest(request.messages, dialect, lambda: Transcript(dialect))
    body = {"contents": transcript.contents(), **_tools(request, dialect)}
    settings = _settings(request.options, dialect)
    system = [clean(request.system)] if request.system else []
    if (schema := request.output_schema) is not None:
        if _refuses_schema(body, transcript, dialect):
            system.append(asking_for_json(request))
        else:
            settings["responseMimeType"] = "application/json"
            settings["responseJsonSchema"] = adapt_schema(schema)
    if system:
        body["systemInstruction"] = {"parts": [{"text": text} for text in system]}
    if settings:
        body["generationConfig"] = settings
    return body


def _refuses_schema(body: dict[str, Any], transcript: Transcript, dialect: Dialect) -> bool:
    """No model takes a schema beside a forced call, and older ones beside any use of tools."""
    if dialect.is_legacy:
        return "tools" in body or transcript.has_calls
    return bool(body.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode") == "ANY")


def _settings(options: ModelOptions, dialect: Dialect) -> dict[str, Any]:
    settings = {
        "maxOutputTokens": options.max_output_tokens,
        "temperature": options.temperature if dialect.takes_temperature else None,
        "thinkingConfig": options.reasoning and thinking_config(options.reasoning, dialect),
    }
    return without_none(settings)


def _tools(request: ModelRequest, dialect: Dialect) -> dict[str, Any]:
    functions = [_function(spec) for spec in request.tools if isinstance(spec, ToolSpec)]
    hosted = {spec.name: _hosted(spec) for spec in request.tools if isinstance(spec, ProviderTool)}
    if not functions:
        return {"tools": [*hosted.values()]} if hosted else {}
    config: dict[str, Any] = {}
    if hosted and not dialect.is_legacy:
        config["includeServerSideToolInvocations"] = True  # the two kinds mix only with this
    # Only a function can be forced. `AUTO` is left unsaid, since a mix of tools refuses it.
    if (choice := request.options.tool_choice) and choice not in ("auto", *hosted):
        config["functionCallingConfig"] = _calling(choice)
    tools = {"tools": [{"functionDeclarations": functions}, *hosted.values()]}
    return {**tools, "toolConfig": config} if config else tools


def _function(spec: ToolSpec) -> dict[str, Any]:
    schema = adapt_schema(spec.parameters)
    return {"name": spec.name, "description": spec.description, "parametersJsonSchema": schema}


def _hosted(spec: ProviderTool) -> dict[str, Any]:
    return {"googleSearch" if spec.name == WEB_SEARCH.name else spec.name: spec.config}


def _calling(choice: str) -> dict[str, Any]:
    if choice == "none":
        return {"mode": "NONE"}
    if choice == "required":
        return {"mode": "ANY"}
    return {"mode": "ANY", "allowedFunctionNames": [choice]}
