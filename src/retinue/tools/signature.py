"""What a function's annotations and docstring say about calling it."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import attrs
import msgspec

from retinue.errors import invalid
from retinue.tools.context import ToolContext, TurnContext
from retinue.tools.schema import Schema, convert, schema_of


@attrs.frozen
class Signature:
    description: str
    parameters: Schema
    is_async: bool
    _arguments: type[msgspec.Struct]
    _context_names: tuple[str, ...]

    def bind(self, arguments: dict[str, Any], context: ToolContext) -> dict[str, Any]:
        """The function's keywords for a model's arguments. Raises `ValueError` if they misfit."""
        # Only those given, so that the function's own defaults fill the rest.
        checked = convert(arguments, self._arguments)
        keywords = {name: getattr(checked, name) for name in arguments}
        for name in self._context_names:
            keywords[name] = context
        return keywords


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


def unwrapped(function: Callable[..., Any]) -> Any:
    """The function beneath any `functools.partial`."""
    return unwrapped(function.func) if isinstance(function, functools.partial) else function


def _read(function: Callable[..., Any], name: str) -> Signature:
    target = unwrapped(function)
    code = target if inspect.isroutine(target) else target.__call__
    if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
        raise invalid(f"The tool {name!r} yields. Return a value; ctx.emit() reports progress.")
    try:
        fields, context_names = _fields(function, typing.get_type_hints(code, include_extras=True))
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
    description = _document(schema, inspect.getdoc(target) or inspect.getdoc(code))
    is_async = inspect.iscoroutinefunction(inspect.unwrap(code)) or inspect.iscoroutinefunction(
        code
    )
    return Signature(description, schema, is_async, arguments, context_names)


def _fields(
    function: Callable[..., Any], hints: dict[str, Any]
) -> tuple[list[Any], tuple[str, ...]]:
    """The Struct fields that the model fills, and the parameters that take the context."""
    fields: list[Any] = []
    context_names = []
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    for name, parameter in inspect.signature(function).parameters.items():
        if name in fixed:
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{name!r} is {parameter.kind.description}. Give it a plain name")
        if name not in hints:
            raise TypeError(f"{name!r} has no type annotation. Write it like `{name}: str`")
        hint, default = hints[name], parameter.default
        if any(kind in (ToolContext, TurnContext) for kind in (hint, *typing.get_args(hint))):
            context_names.append(name)
        elif default is parameter.empty:
            fields.append((name, hint))
        elif default is None or isinstance(default, str | int | float):
            fields.append((name, hint | None if default is None else hint, default))
        else:
            fields.append((name, hint, msgspec.field(default_factory=object)))  # never read
    return fields, tuple(context_names)


def _document(schema: Schema, docstring: str | None) -> str:
    """Move each parameter's description into the schema, and return the tool's own."""
    if not docstring or "\n" not in docstring:
        return docstring or ""
    import docstring_parser

    parsed = docstring_parser.parse(docstring)
    for parameter in parsed.params:
        if parameter.description and parameter.arg_name in schema["properties"]:
            schema["properties"][parameter.arg_name].setdefault(
                "description", parameter.description
            )
    return (parsed.description or "").strip()
