"""What the API reference says of each public name."""

import ast
import functools
import importlib
import inspect
import itertools

import attrs
import msgspec

from retinue import Event
from tests.api import signatures
from tests.api.signatures import declared, definitions, own_classes, type_text, value_text
from tests.api.topics import MADE_BY_RETINUE, NAMES

MODULES = ["", ".models", ".claude_code", ".bridge", ".serve", ".testing"]
NO_DOCSTRING = "(This has no docstring.)"
SYNTAX = {
    "__aenter__": "`async with`",
    "__enter__": "`with`",
    "__call__": "calling",
    "__add__": "`+`",
    "__bool__": "`bool()`",
    "__contains__": "`in`",
    "__iter__": "`for`",
    "__len__": "`len()`",
}


@functools.cache
def exports():
    """From each public name to the modules that export it."""
    found = {}
    for module in (importlib.import_module(f"retinue{each}") for each in MODULES):
        for name in module.__all__:
            found.setdefault(name, []).append(module)
    return found


def thing(name):
    return getattr(exports()[name][0], name)


def link(name):
    earlier = [each.lower() for each in NAMES[: NAMES.index(name)]].count(name.lower())
    return f"[`{name}`](#{name.lower()}{f'-{earlier}' if earlier else ''})"


def listing(items):
    return ", ".join(f"`{item}`" for item in items)


def entry(name):
    """The paragraphs beneath the name's heading."""
    it = thing(name)
    homes = [module.__name__ for module in exports()[name]]
    facts = [] if homes == ["retinue"] else [f"In {listing(homes)}."]
    if inspect.isfunction(it):
        return [_block(*_call(name, it)), inspect.getdoc(it) or NO_DOCSTRING, *facts]
    if not inspect.isclass(it):
        alias, doc = signatures.aliases()[name]
        return [f"```py\n{name} = {type_text(alias)}\n```", doc or NO_DOCSTRING, *facts]
    facts += _facts(it)
    text, members = [ast.get_docstring(definitions(it)[-1]) or NO_DOCSTRING], _members(it)
    if name.endswith("Proxy"):  # whose members are described at the real thing
        facts.append(f"It has {listing(each for each in dir(it) if not each.startswith('_'))}.")
        members = []
    elif name in MADE_BY_RETINUE or issubclass(it, Event):
        members = [*_own_fields(it), *members]
    elif (first := _first_with_constructor(it)) != name:
        facts.append(f"It takes the arguments of {link(first)}.")
    else:
        found = signatures.constructor_parameters(it, _is_public)
        text = [_block(name, signatures.parameter_texts(found), ""), *text, *_constructor_docs(it)]
    bullets = "\n".join(_bullet(*each) for each in members)
    return [each for each in [*text, " ".join(facts), bullets] if each]


def _first_with_constructor(cls):
    if not inspect.isfunction(cls.__init__):
        return cls.__name__
    return next(name for name in NAMES if thing(name).__init__ is cls.__init__)


def _constructor_docs(cls):
    inits = [] if attrs.has(cls) else [vars(each).get("__init__") for each in _shown_classes(cls)]
    return [inspect.cleandoc(init.__doc__) for init in inits if init and init.__doc__]


def _call(name, function):
    prefix = "async " if inspect.iscoroutinefunction(function) else ""
    texts = signatures.parameter_texts(signatures.parameters(function))
    return prefix + name, texts, f" -> {signatures.return_text(function)}"


def _block(name, texts, end):
    code = f"{name}({', '.join(texts)}){end}"
    if len(code) > 90:
        code = "".join([f"{name}(\n", *(f"    {text},\n" for text in texts), f"){end}"])
    return f"```py\n{code}\n```"


def _bullet(code, doc):
    lines = f"- `{code}`" + (f"<br>\n{doc}" if doc else "")
    return "\n  ".join(filter(None, lines.splitlines()))


def _is_public(cls):
    return cls.__name__ in exports() and thing(cls.__name__) is cls


def _public_base(cls):
    return next(filter(_is_public, cls.__mro__[1:]), None)


def _shown_classes(cls):
    """A class and its private bases, whose members have no other place in the reference."""
    return [each for each in own_classes(cls) if not issubclass(_public_base(cls) or object, each)]


def _own_fields(cls):
    inherited = getattr(_public_base(cls), "__struct_fields__", ())
    for name in getattr(cls, "__struct_fields__", ()):
        if name not in inherited:
            yield f"{name}: {type_text(declared(cls)[name])}", ""


def _facts(cls):
    facts = []
    if base := _public_base(cls):
        facts.append(f"Derives from {link(base.__name__)}.")
    elif issubclass(cls, Exception):
        facts.append(f"Derives from `{cls.__base__.__name__}`.")
    if variables := getattr(cls, "__parameters__", ()):
        names = ", ".join(each.__name__.removesuffix("_co") for each in variables)
        facts.append(f"Its type is written `{cls.__name__}[{names}]`.")
    if issubclass(cls, msgspec.Struct):
        config = cls.__struct_config__
        tag = f', tagged `"{config.tag_field}": "{config.tag}"`' if config.tag else ""
        facts.append(f"A Struct{tag}.")
    own = {name for each in _shown_classes(cls) for name in vars(each)}
    if supported := [words for name, words in SYNTAX.items() if name in own]:
        facts.append(f"Supports {', '.join(supported)}.")
    if attributes := _attributes(cls):
        facts.append(f"Attributes: {listing(attributes)}.")
    return facts


def _attributes(cls):
    """What its methods set on `self`, and nothing else declares."""
    assigned = [
        node.attr
        for each in _shown_classes(cls)
        for node in sorted(ast.walk(definitions(each)[-1]), key=lambda n: getattr(n, "lineno", 0))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if ast.unparse(node.value) == "self" and not node.attr.startswith("_")
    ]
    return [
        name
        for name in dict.fromkeys(assigned)
        if inspect.ismemberdescriptor(getattr(cls, name, None)) or not hasattr(cls, name)
    ]


def _members(cls):
    """Each method, property and class attribute, as its signature and docstring."""
    has_fields = attrs.has(cls) or issubclass(cls, msgspec.Struct)
    seen = set(inspect.signature(cls).parameters if has_fields else ())
    base = _public_base(cls)
    for owner in reversed(_shown_classes(cls)):
        body = definitions(owner)[-1].body
        for node, following in itertools.zip_longest(body, body[1:]):
            name = _name_of(node)
            if name.startswith("_") or name in seen or name not in vars(owner):
                continue
            seen.add(name)
            member = inspect.getattr_static(cls, name)
            if isinstance(node, ast.Assign | ast.AnnAssign):
                kind = f": {type_text(node.annotation)}" if hasattr(node, "annotation") else ""
                yield f"{name}{kind} = {value_text(member)}", signatures.docstring_in(following)
            elif member.__doc__ or not hasattr(base, name):  # or the base has said it all
                yield _method(name, member), inspect.cleandoc(member.__doc__ or NO_DOCSTRING)


def _name_of(node):
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
            return name
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
            return name
    return "_"


def _method(name, member):
    if isinstance(member, property):
        return f"{name}: {signatures.return_text(member.fget)}"
    if isinstance(member, classmethod | staticmethod):
        member = member.__func__
        name = member.__qualname__
    name, texts, end = _call(name, member)
    return f"{name}({', '.join(texts)}){end}"
