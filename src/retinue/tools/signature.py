"""What a function's annotations say about calling it."""

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any
from weakref import WeakKeyDictionary

import attrs
import msgspec

from retinue.checks import invalid
from retinue.messages.text import from_json, to_json
from retinue.tools.adapters import adapt
from retinue.tools.context import ToolContext, TurnContext
from retinue.tools.docstrings import read_docstring
from retinue.tools.schema import Schema, convert, schema_of
from retinue.tools.tool import misfit


@attrs.frozen
class Signature:
    description: str
    parameters: Schema
    defaults: dict[str, Any]
    context_names: tuple[str, ...]
    _arguments: type[msgspec.Struct]

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The function's keywords for a model's arguments. Its own defaults fill the rest."""
        try:
            checked = convert(arguments, self._arguments)
        except ValueError as error:
            raise misfit(error) from None
        keywords = msgspec.structs.asdict(checked)
        if len(keywords) == len(arguments):
            return keywords
        return {name: keywords[name] for name in arguments}


# Reading a signature takes as long as ten turns, and programs build many agents alike.
_of_functions: WeakKeyDictionary[object, Signature] = WeakKeyDictionary()
_of_methods: WeakKeyDictionary[object, Signature] = WeakKeyDictionary()


def signature_of(function: Callable[..., Any], name: str) -> Signature:
    if inspect.ismethod(function):
        known, key = _of_methods, function.__func__
    elif inspect.isfunction(function):
        known, key = _of_functions, function
    else:
        return _read(function, name)
    if (signature := known.get(key)) is None:
        signature = known[key] = _read(function, name)
    return signature


def layers(function: Any) -> list[Any]:
    """A callable, then whatever its partials and decorators wrap, from the outside in."""
    if isinstance(function, functools.partial):
        return [function, *layers(function.func)]
    return [function, *(layers(function.__wrapped__) if hasattr(function, "__wrapped__") else ())]


def _read(function: Callable[..., Any], name: str) -> Signature:
    try:
        every = _parameters(function)
        shown = [parameter for parameter in every if not _takes_context(parameter.annotation)]
        fields = [_field(parameter) for parameter in shown]
        arguments = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        schema = schema_of(arguments)
    except NameError as error:
        raise invalid(
            f"The annotations of the tool {name!r} cannot be read: {error}. Define that type at "
            "the top level of the tool's module."
        ) from None
    except (TypeError, ValueError) as error:
        raise invalid(f"The tool {name!r} has an unusable parameter: {error}.") from None
    del schema["title"]
    documented = next(filter(inspect.isfunction, layers(function)), layers(function)[-1])
    description, notes = read_docstring(documented)
    for parameter in shown:
        _annotate(schema["properties"][parameter.name], parameter, notes.get(parameter.name))
    context_names = tuple(each.name for each in every if _takes_context(each.annotation))
    defaults = {each.name: each.default for each in shown if each.default is not each.empty}
    return Signature(description, schema, defaults, context_names, arguments)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """The parameters that no partial has filled, with their annotations evaluated."""
    *outer, target = layers(function)
    fixed = {key for each in outer if isinstance(each, functools.partial) for key in each.keywords}
    code = target if inspect.isroutine(target) else inspect.unwrap(target.__call__)
    found = [p for p in inspect.signature(function).parameters.values() if p.name not in fixed]
    for parameter in found:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name!r} is {parameter.kind.description}. Give it a plain name")
        if parameter.annotation is parameter.empty:
            raise TypeError(f"{name!r} has no type annotation. Write it like `{name}: str`")
    # These alone: the others may name types that are imported only for a type checker.
    needed = SimpleNamespace(__annotations__={each.name: each.annotation for each in found})
    hints = typing.get_type_hints(needed, getattr(code, "__globals__", {}), include_extras=True)
    return [each.replace(annotation=hints[each.name]) for each in found]


def _takes_context(hint: Any) -> bool:
    return any(kind in (ToolContext, TurnContext) for kind in (hint, *typing.get_args(hint)))


def _field(parameter: inspect.Parameter) -> Any:
    name, hint, default = parameter.name, parameter.annotation, parameter.default
    if default is parameter.empty:
        return name, adapt(hint)
    if type(default).__name__ == "FieldInfo":
        raise TypeError(
            f"{name!r} has a Field() as its default, which Python would pass as its value. "
            f"Write it like `{name}: Annotated[int, Field(...)] = 3`"
        )
    never_read = msgspec.field(default_factory=object)
    return name, adapt(hint | None if default is None else hint), never_read


def _annotate(schema: Schema, parameter: inspect.Parameter, note: str | None) -> None:
    """Add a parameter's description, from `Annotated` or the docstring, and its default."""
    hint, default = parameter.annotation, parameter.default
    extras = hint.__metadata__ if typing.get_origin(hint) is Annotated else ()
    if note := next((extra for extra in extras if isinstance(extra, str)), note):
        schema.setdefault("description", note)
    with contextlib.suppress(ValueError):  # it has no default, or one that JSON cannot express
        plain = from_json(to_json(default))
        if plain is not None or default is None:  # infinity is written as null
            schema["default"] = plain
