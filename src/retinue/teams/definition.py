"""What a team file may say. The published JSON Schema is made from these classes."""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, inspect

from retinue.agents.budgets import Budget
from retinue.agents.limits import DEFAULT_LIMITS, Limits
from retinue.agents.output import Output, output_for
from retinue.messages.approvals import Approver
from retinue.messages.text import clean
from retinue.models.model import DEFAULT_OPTIONS, ModelOptions
from retinue.models.prices import Price
from retinue.teams.reading import Place

MAX_AGENTS = 100
# An agent's name becomes the name of a tool, with room for "transfer_to_".
NAME = re.compile(r"[a-zA-Z0-9_-]{1,52}")


def _doc(text: str) -> Meta:
    return Meta(description=text)


class ModelSettings(Struct, frozen=True):
    """A model that needs more than its name. Any text here may use ${VARIABLE}."""

    name: Annotated[str, _doc("Such as anthropic:claude-sonnet-5-5 or chat:qwen3.")]
    api_key: str | None = None
    base_url: str | None = None
    headers: dict[str, str] | None = None
    retries: int | None = None
    max_concurrency: int | None = None
    timeout: Annotated[float | None, _doc("Seconds that the server may stay silent.")] = None
    price: Price | None = None


class ServerSettings(Struct, frozen=True):
    """An MCP server: a command to run, or a url. Any text here may use ${VARIABLE}."""

    command: Annotated[list[str] | None, _doc("The program, then each argument.")] = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    prefix: Annotated[str | None, _doc("Goes before the name of each tool.")] = None
    allow: Annotated[list[str] | None, _doc("The tools to offer. By default, all.")] = None
    approval: Annotated[bool | list[str], _doc("The tools that need it, or true for all.")] = False
    approver: Annotated[
        Approver | dict[str, Approver] | None, _doc("Who may approve: for every tool, or by name.")
    ] = None
    timeout: Annotated[float | None, _doc("Seconds for each call.")] = None
    connect_timeout: float | None = None


class ToolSettings(Struct, frozen=True):
    """A tool that needs more than its name."""

    name: Annotated[str, _doc("A built-in tool, or module:function.")]
    approval: Annotated[bool | None, _doc("With true, every call needs it.")] = None
    approver: Annotated[Approver | None, _doc("With user, the person in the chat may too.")] = None


class Compaction(Struct, frozen=True):
    """Replaces older history with a summary, once the history has threshold_tokens."""

    threshold_tokens: int
    model: Annotated[str | ModelSettings | None, _doc("By default, the agent's own.")] = None
    summary_words: int | None = None
    appendix_tokens: int | None = None
    prompt: str | None = None


class Member(Struct, frozen=True, kw_only=True):
    """What every type of agent may say."""

    description: Annotated[str | None, _doc("Tells other agents when to call this one.")] = None
    system: Annotated[str | None, _doc("The system prompt.")] = None
    tools: Annotated[list[str | ToolSettings], _doc("Built-in tools, or module:function.")] = []
    subagents: Annotated[list[str], _doc("Agents that start afresh for each call.")] = []
    peers: Annotated[list[str], _doc("Agents that remember this conversation's calls.")] = []
    mcp: Annotated[dict[str, ServerSettings], _doc("MCP servers, by name.")] = {}
    output: Annotated[dict[str, Any] | None, _doc("The JSON Schema of its answers.")] = None
    limits: Limits = DEFAULT_LIMITS
    budget: Budget | None = None


class ModelMember(Member, frozen=True, kw_only=True):
    """An agent that talks to a model."""

    type: Literal["agent"] = "agent"
    model: Annotated[str | ModelSettings | None, _doc("Such as ollama:qwen3.")] = None
    handoffs: Annotated[list[str], _doc("Agents that may take over the conversation.")] = []
    options: ModelOptions = DEFAULT_OPTIONS
    compaction: Compaction | None = None


class ClaudeCodeMember(Member, frozen=True, kw_only=True):
    """An agent whose turns are taken by the claude program."""

    type: Literal["claude-code"]
    model: Annotated[str | None, _doc("The program's name for a model, such as sonnet.")] = None
    builtin_tools: Annotated[list[str] | None, _doc("The program's own. By default, all.")] = None
    allowed_tools: Annotated[list[str], _doc("Those that need no approval.")] = []
    permission_mode: str = "default"
    max_turns: int | None = None
    cli_path: str | None = None
    env: Annotated[dict[str, str], _doc("Its values may use ${VARIABLE}.")] = {}


class Definition(Struct, frozen=True):
    """A team of agents for Retinue."""

    version: Literal[1]
    agents: Annotated[dict[str, dict[str, Any]], _doc("By name. The first is the main one.")]


MEMBER_TYPES: dict[str, type[ModelMember | ClaudeCodeMember]] = {
    "agent": ModelMember,
    "claude-code": ClaudeCodeMember,
}


# FOLD: Plain data to the classes of a definition, with the place of whatever does not fit.
# FOLD:
# FOLD:
# `msgspec.convert` would do the same, but its errors hide keys and suggest nothing.
# FOLD: No error here quotes a value that could be a secret.

T = TypeVar("T")

_MAPPING, _LIST, _TEXT = "a mapping of keys to values", "a list", "text"
_WHOLE, _NUMBER, _BOOL = "a whole number", "a number", "true or false"

_VALUES: dict[Any, str] = {
    bool: _BOOL, int: _WHOLE, float: _NUMBER, str: _TEXT, list: _LIST, tuple: _LIST,
    Mapping: _MAPPING, type(None): "nothing",
}  # fmt: skip
_TYPES: dict[type[inspect.Type], str] = {
    inspect.BoolType: _BOOL, inspect.IntType: _WHOLE, inspect.FloatType: _NUMBER,
    inspect.StrType: _TEXT, inspect.ListType: _LIST, inspect.DictType: _MAPPING,
    inspect.StructType: _MAPPING, inspect.DataclassType: _MAPPING,
}  # fmt: skip

_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)


def shaped(value: object, kind: type[T], place: Place) -> T:
    made: T = _shaped(value, _info(kind), place)
    return made


def _shaped(value: Any, kind: inspect.Type, place: Place) -> Any:
    choices = _choices(kind)
    value = _as_number(value, choices)
    match _fitting(value, choices, place):
        case inspect.StructType() | inspect.DataclassType() as record:
            return _record(value, record, place)
        case inspect.DictType(value_type=inner):
            return {str(key): _shaped(item, inner, place / str(key)) for key, item in value.items()}
        case inspect.ListType(item_type=inner):
            return [_shaped(item, inner, place / index) for index, item in enumerate(value)]
        case inspect.LiteralType(values=valid) if value not in valid:
            raise place.unknown("value", str(value), [str(each) for each in valid])
        case inspect.StrType():
            return clean(str(value))  # an escape can spell half of a character
    return value


def _record(
    value: Mapping[Any, Any], kind: inspect.StructType | inspect.DataclassType, place: Place
) -> Any:
    fields = {field.name: field for field in kind.fields}
    given = {}
    for key, item in value.items():
        if key not in fields:
            raise (place / str(key)).unknown("key", str(key), fields)
        if item is not None:  # YAML's `tools:` with nothing after it
            given[key] = _shaped(item, fields[key].type, place / key)
    for name, field in fields.items():
        if field.required and name not in given:
            raise place.error(f"The key {name!r} is missing. Add it.")
    with place.blamed():
        return kind.cls(**given)


def _choices(kind: inspect.Type) -> list[inspect.Type]:
    match kind:
        case inspect.Metadata(type=inner):
            return _choices(inner)
        case inspect.UnionType(types=inners):
            return [choice for inner in inners for choice in _choices(inner)]
    return [] if isinstance(kind, inspect.NoneType) else [kind]


def _as_number(value: object, choices: list[inspect.Type]) -> object:
    """`"50"` and `50.0` can only mean 50 where nothing but a number fits."""
    wanted = {_word_for_type(each) for each in choices if not isinstance(each, inspect.AnyType)}
    if isinstance(value, str) and wanted == {_WHOLE} and re.fullmatch(r"\d{1,18}", value):
        return int(value)
    if isinstance(value, str) and wanted == {_NUMBER} and re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    if isinstance(value, float) and _WHOLE in wanted and value.is_integer():
        return int(value)
    return value


def _fitting(value: object, choices: list[inspect.Type], place: Place) -> inspect.Type:
    if isinstance(choices[0], inspect.AnyType):
        return choices[0]
    found, wanted = _word_for(value), {_word_for_type(choice): choice for choice in choices}
    # A whole number serves as text too, as a port does in a command.
    for word in (_WHOLE, _NUMBER, _TEXT) if found == _WHOLE else (found,):
        if word in wanted:
            return wanted[word]
    hint = ""
    if _TEXT in wanted and found in (_BOOL, _NUMBER):
        hint = " Put it in quotes."
    elif _LIST in wanted and found == _TEXT:
        hint = " Write it as [first, second]."
    elif found == _TEXT and wanted.keys() & {_WHOLE, _NUMBER}:
        hint = " Write it in digits, with no separators."
    raise place.error(f"Expected {' or '.join(wanted)}, but found {found}.{hint}")


def _word_for(value: object) -> str:
    words = (word for kind, word in _VALUES.items() if isinstance(value, kind))
    return next(words, f"a {type(value).__name__}")


def _word_for_type(kind: inspect.Type) -> str:
    if isinstance(kind, inspect.LiteralType):
        return _word_for(kind.values[0])
    return _TYPES[type(kind)]


# FOLD: An agent's `output`. JSON Schema ignores a word that it does not know, and with it a typo.

_JSON_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_NOTES = ("title", "description", "default", "examples", "$schema", "$id", "$comment")
_OF_OTHERS = ("then", "else", "minContains", "maxContains", "additionalItems", "dependencies", "id")


def output_of(schema: dict[str, Any] | None, place: Place) -> Output | None:
    if schema is None:
        return None
    from jsonschema import Draft202012Validator

    _check(schema, [*Draft202012Validator.VALIDATORS, *_BY_NAME, *_NOTES, *_OF_OTHERS], place)
    with place.blamed():
        return output_for(schema)


def _check(schema: object, keywords: list[str], place: Place) -> None:
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            _check(item, keywords, place / index)
    for key, value in schema.items() if isinstance(schema, dict) else ():
        if key == "type":
            _check_type(value, place / key)
        elif key in _NESTED:
            _check(value, keywords, place / key)
        elif key in _BY_NAME and isinstance(value, dict):
            for name, item in value.items():
                _check(item, keywords, place / key / name)
        elif key not in keywords and _is_a_slip(str(key), keywords):
            raise (place / key).unknown("keyword", str(key), keywords)


def _is_a_slip(word: str, keywords: list[str]) -> bool:
    """Any other word may be a provider's own, such as `propertyOrdering`."""
    near = get_close_matches(word.lower(), [each.lower() for each in keywords], cutoff=0.75)
    return bool(near) and not word.startswith("x-") and word != "example"


def _check_type(value: object, place: Place) -> None:
    for word in value if isinstance(value, list) else [value]:
        if word is None:
            raise place.error('The type null is written in quotes: "null".')
        if word not in _JSON_TYPES:
            raise place.unknown("type", str(word), _JSON_TYPES)
