"""Types that only pydantic understands, handed to it. It is imported only if the user has it."""

import contextlib
import sys
import typing
from typing import Any

import msgspec

from retinue.messages.text import to_json


class Adapted(type):
    """Stands for a pydantic type, so that msgspec passes its data and its schema to our hooks."""

    adapter: Any

    def __instancecheck__(cls, value: object) -> bool:
        return True  # the adapter has checked it


def adapt(kind: Any) -> Any:
    """`kind`, as a whole in pydantic's care if it names pydantic's types and none of msgspec's."""
    if "pydantic" not in sys.modules:
        return kind
    parts = [kind]
    for part in parts:
        parts += typing.get_args(part)
    if not any(map(is_pydantic, parts)) or any(map(_is_msgspec, parts)):
        return kind
    import pydantic

    with contextlib.suppress(pydantic.PydanticUserError):  # msgspec may know the other parts
        return Adapted("Adapted", (), {"adapter": pydantic.TypeAdapter(kind)})
    return kind


def is_pydantic(part: object) -> bool:
    """Whether this is one of pydantic's classes or constraints, or a class made with it."""
    home = str(getattr(part, "__module__", "")).partition(".")[0]
    return home in ("pydantic", "annotated_types") or hasattr(part, "__pydantic_validator__")


def _is_msgspec(part: object) -> bool:
    return isinstance(part, msgspec.Meta) or hasattr(part, "__struct_fields__")


def schemas(kinds: list[Adapted]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A schema for each type, and their definitions, under names that msgspec never gives."""
    import pydantic

    try:
        each, shared = pydantic.TypeAdapter.json_schemas(
            [(index, "validation", kind.adapter) for index, kind in enumerate(kinds)],
            ref_template="#/$defs/:{model}",
        )
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None
    return list(each.values()), {f":{name}": one for name, one in shared.get("$defs", {}).items()}


def validate(kind: Adapted, data: object) -> Any:
    import pydantic

    try:
        # As JSON, because a strict model takes a date or a UUID from a string in no other way.
        return kind.adapter.validate_json(to_json(data))
    except pydantic.ValidationError as error:
        # pydantic's own message quotes the data, which may be a child's conversation (G4).
        faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
        raise ValueError("; ".join(": ".join(filter(None, fault)) for fault in faults)) from None
