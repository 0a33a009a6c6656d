"""An agent's `output`. JSON Schema ignores a word that it does not know, and with it a typo."""

from difflib import get_close_matches
from typing import Any

from retinue.agents.output import Output, output_for
from retinue.teams.places import Place

_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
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
        if word not in _TYPES:
            raise place.unknown("type", str(word), _TYPES)
