"""The JSON Schema of team files. `python -m retinue.teams.schema` prints it.

It is apart from `definition`, because Python warns when it runs a module that is already imported.
"""

import json
from typing import Any

import msgspec

from retinue.teams.definition import MAX_AGENTS, MEMBER_TYPES, NAME, Definition


def team_schema() -> dict[str, Any]:
    (_, *members), definitions = msgspec.json.schema_components(
        [Definition, *MEMBER_TYPES.values()]
    )
    for record in definitions.values():
        record["additionalProperties"] = False
        for field in record["properties"].values():
            field.pop("default", None)
    root = definitions.pop(Definition.__name__)
    root["properties"]["$schema"] = {"type": "string"}
    root["properties"]["agents"] |= {
        "minProperties": 1,
        "maxProperties": MAX_AGENTS,
        "propertyNames": {"pattern": f"^{NAME.pattern}$"},
        "additionalProperties": {"anyOf": members},
    }
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **root, "title": "Retinue team", "$defs": definitions}


if __name__ == "__main__":
    print(json.dumps(team_schema(), indent=2))
