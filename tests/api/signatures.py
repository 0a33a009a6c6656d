"""Signatures as text. Types are read from the source, so that every Python gives the same text."""

import ast
import functools
import inspect
import itertools
import re
import sys
from inspect import Parameter
from pathlib import Path

import attrs
import msgspec

import retinue

# What a private class in a signature is to a user.
PUBLIC_WORDS = {
    "Addressee": "Address",
    "BaseAgent": "Agent | ClaudeCode | Workflow",
    "StandIn": "Proxy",
    "_LooseContext": "ToolContext",
}


@functools.cache
def _statements(path):
    return ast.parse(Path(path).read_text("utf-8")).body


def definitions(thing):
    """The nodes that define a class or function: any overloads, and then the real one."""
    body = _statements(sys.modules[thing.__module__].__file__)
    for name in thing.__qualname__.split("."):
        found = [node for node in body if getattr(node, "name", None) == name]
        body = found[-1].body
    return found


def docstring_in(statement):
    """The text of a bare string, which documents the assignment above it."""
    match statement:
        case ast.Expr(ast.Constant(str(text))):
            return inspect.cleandoc(text)
    return ""


@functools.cache
def aliases():
    """From the name of each type alias to its value and its docstring."""
    return {
        node.target.id: (node.value, docstring_in(following))
        for path in sorted(Path(retinue.__file__).parent.rglob("*.py"))
        if "TypeAlias" in path.read_text("utf-8")
        for node, following in itertools.pairwise([*_statements(path), None])
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) == "TypeAlias"
    }


def type_text(node):
    """An annotation, with the aliases that users cannot import written out."""
    match node:
        case ast.Constant(str(forward_reference)):
            return type_text(ast.parse(forward_reference, mode="eval").body)
        case ast.Name(name) if name in aliases() and name not in retinue.__all__:
            return type_text(aliases()[name][0])
        case ast.Name(name):
            return PUBLIC_WORDS.get(name, name.removesuffix("_co"))
        case ast.Subscript(ast.Name("Literal")):
            return ast.unparse(node).replace("'", '"')
        case ast.Subscript(ast.Name("ClassVar"), inner):
            return type_text(inner)
        case ast.Subscript(ast.Name(name) as outer, inner):
            if name in aliases() and name not in retinue.__all__:
                return re.sub(r"\bT\b", type_text(inner), type_text(outer))
            return f"{type_text(outer)}[{type_text(inner)}]"
        case ast.BinOp(left, ast.BitOr(), right):
            return f"{type_text(left)} | {type_text(right)}"
        case ast.Tuple(items):
            return ", ".join(map(type_text, items))
        case ast.List(items):
            return f"[{', '.join(map(type_text, items))}]"
    return ast.unparse(node)


def value_text(value):
    if isinstance(value, str):
        return f'"{value}"' if len(value) < 40 else "..."
    if attrs.has(type(value)) and value == type(value)():
        return f"{type(value).__name__}()"
    return "..." if value is ... else repr(value)


def own_classes(cls):
    return [each for each in cls.__mro__ if each.__module__.startswith("retinue.")]


def declared(cls):
    """The types of the names in the bodies of a class and its bases."""
    return {
        node.target.id: node.annotation
        for each in reversed(own_classes(cls))
        for node in definitions(each)[-1].body
        if isinstance(node, ast.AnnAssign)
    }


def _arguments(node):
    return {each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)}


def _typical(nodes):
    """Of a function's overloads, the one that says most."""
    return next((node for node in nodes if "type[T]" in ast.unparse(node.args)), nodes[0])


def _unpacked(function, annotation):
    """The keywords behind `**options: Unpack[...]`, which has no defaults to show."""
    options = function.__globals__[annotation.slice.id]
    # A TypedDict forgets its bases, so they too are read from the source.
    pending, types = [options], {}
    for each in pending:
        node = definitions(each)[-1]
        scope = vars(sys.modules[each.__module__])
        pending += [scope[base.id] for base in node.bases if base.id != "TypedDict"]
        types |= {f.target.id: f.annotation for f in node.body if isinstance(f, ast.AnnAssign)}
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=..., annotation=node)
        for name, node in types.items()
    ]


def parameters(function):
    """Those of a function or method, less `self`, each annotated with a node of the source."""
    function = inspect.unwrap(function)
    nodes = definitions(function)
    typical = _arguments(_typical(nodes))
    types, found = typical | _arguments(nodes[-1]), {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_rest = parameter.kind is parameter.VAR_KEYWORD and function.__name__ != "__init__"
        if is_rest and isinstance(typical.get(name), ast.Subscript):
            for each in _unpacked(function, typical[name]):
                found.setdefault(each.name, each)
        else:
            found[name] = parameter.replace(annotation=types[name])
    return [each for name, each in found.items() if name not in ("self", "cls")]


def constructor_parameters(cls, is_public):
    """Keywords that go on to a private base are written out, as users cannot look them up."""
    if attrs.has(cls) or issubclass(cls, msgspec.Struct):
        types = declared(cls)
        found = inspect.signature(cls).parameters
        made = msgspec.structs.fields(cls) if issubclass(cls, msgspec.Struct) else []
        fresh = {f.name: f.default_factory() for f in made if callable(f.default_factory)}
        for field in attrs.fields(cls) if attrs.has(cls) else []:
            if field.converter:
                types[field.name] = parameters(field.converter)[0].annotation
        return [
            each.replace(annotation=types[name], default=fresh.get(name, each.default))
            for name, each in found.items()
        ]
    makers = [each for each in own_classes(cls) if "__init__" in vars(each)]
    found = parameters(makers[0].__init__) if makers else []
    if len(makers) > 1 and not is_public(makers[1]) and found[-1].kind is Parameter.VAR_KEYWORD:
        inherited = parameters(makers[1].__init__)
        return found[:-1] + [each for each in inherited if each.kind is each.KEYWORD_ONLY]
    return found


def parameter_texts(found):
    texts, last = [], None
    for each in found:
        if last is each.POSITIONAL_ONLY and each.kind is not last:
            texts.append("/")
        if each.kind is each.KEYWORD_ONLY and last not in (each.KEYWORD_ONLY, each.VAR_POSITIONAL):
            texts.append("*")
        if each.kind is each.VAR_KEYWORD:
            texts.append(f"**{each.name}")
        else:
            star = "*" if each.kind is each.VAR_POSITIONAL else ""
            default = "" if each.default is each.empty else f" = {value_text(each.default)}"
            texts.append(f"{star}{each.name}: {type_text(each.annotation)}{default}")
        last = each.kind
    return [*texts, "/"] if last is Parameter.POSITIONAL_ONLY else texts


def return_text(function):
    nodes = definitions(inspect.unwrap(function))
    node = _typical(nodes)
    text = type_text(node.returns)
    if any(ast.unparse(each) == "contextmanager" for each in node.decorator_list):
        return text.replace("Iterator", "AbstractContextManager", 1)
    return text
