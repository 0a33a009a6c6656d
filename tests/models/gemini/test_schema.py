import copy

import msgspec
import pytest

from retinue.models.protocols.schemas import gemini_schema
from tests.models.gemini.asking import body_of

TEXT, REF = {"type": "string"}, {"$ref": "#/$defs/A"}


@pytest.mark.parametrize(
    ("given", "adapted"),
    [
        ({"const": "a"}, {"enum": ["a"], "type": "string"}),
        ({"enum": [True]}, {"type": "boolean", "description": '{"enum":[true]}'}),
        (TEXT | {"pattern": "a+"}, TEXT | {"description": '{"pattern":"a+"}'}),
        (REF | {"description": "An A."}, {"anyOf": [REF], "description": "An A."}),
        ({"oneOf": [REF, TEXT], "discriminator": {}}, {"anyOf": [REF, TEXT]}),
        ({"allOf": [{"$ref": "#/definitions/A"}]}, {"anyOf": [REF]}),
        ({"items": [TEXT, True]}, {"prefixItems": [TEXT, {}]}),
        ({"additionalProperties": TEXT | {"$comment": ""}}, {"additionalProperties": TEXT}),
    ],
)
def test_a_schema_is_rewritten_in_geminis_subset(given, adapted):
    schema = {"$schema": "", "properties": {"pattern": given}, "definitions": {"A": TEXT}}
    before = copy.deepcopy(schema)
    assert gemini_schema(schema) == {"properties": {"pattern": adapted}, "$defs": {"A": TEXT}}
    assert schema == before


class Tree(msgspec.Struct):
    label: str
    branches: "list[Tree]"


def plant(tree: Tree) -> None:
    """Plant a tree."""


async def test_only_the_property_that_closes_a_cycle_becomes_optional():
    [tool] = (await body_of(tools=[plant]))["tools"][0]["functionDeclarations"]
    schema = tool["parametersJsonSchema"]
    assert (schema["required"], schema["$defs"]["Tree"]["required"]) == (["tree"], ["label"])
    assert 'Always include "branches"' in schema["$defs"]["Tree"]["description"]
