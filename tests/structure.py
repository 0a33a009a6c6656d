"""Finds import cycles in the source, and files that read another file's private names.

`python -m tests.structure [FOLDER]` lists both, with the number of files and lines.
"""

import ast
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src" / "retinue"

# The standard library spells these public names with an underscore.
_NOT_PRIVATE = {"_asdict", "_exit", "_fields", "_get_running_loop", "_replace"}


def modules_in(package):
    """The syntax tree of each module, by its dotted name."""
    trees = {}
    for path in sorted(package.rglob("*.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        trees[name.removesuffix(".__init__")] = ast.parse(path.read_text(encoding="utf-8"))
    return trees


def _imports(tree, modules):
    """Every import counts, also one inside a function or under `TYPE_CHECKING`."""
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Write imports in full, so that they can be followed."
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in modules else node.module for name in inner}
    return found & modules.keys()


def import_cycles(modules):
    """Each group of modules that import each other in a circle."""
    imports = {name: _imports(tree, modules) for name, tree in modules.items()}
    reaches = {}
    for name in modules:
        reached, pending = set(), [name]
        while pending:
            new = imports[pending.pop()] - reached
            reached |= new
            pending += new
        reaches[name] = reached
    groups = {frozenset(b for b in reaches[a] if a in reaches[b]) for a in modules}
    return sorted(sorted(group) for group in groups if group)


def _is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in _NOT_PRIVATE


def _is_self(node):
    """A subclass may use what it inherits."""
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "super"
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def _own_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif not isinstance(getattr(node, "ctx", None), ast.Store):
            continue
        elif isinstance(node, ast.Name):
            yield node.id
        elif isinstance(node, ast.Attribute) and _is_self(node.value):
            yield node.attr


def private_reads(modules):
    """Each use of a private name that its own file does not define."""
    found = []
    for module, tree in modules.items():
        own = set(_own_names(tree))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not _is_self(node.value):
                names = [node.attr]
            elif isinstance(node, ast.ImportFrom):
                names = [alias.name for alias in node.names]
            else:
                continue
            foreign = [name for name in names if _is_private(name) and name not in own]
            found += [f"{module}:{node.lineno} {name}" for name in foreign]
    return found


if __name__ == "__main__":
    package = Path(sys.argv[1]) if sys.argv[1:] else SOURCE
    modules = modules_in(package)
    cycles, reads = import_cycles(modules), private_reads(modules)
    print(*(f"cycle: {' '.join(cycle)}" for cycle in cycles), *reads, sep="\n")
    lines = sum(len(path.read_bytes().splitlines()) for path in package.rglob("*.py"))
    print(f"{len(modules)} files, {lines} lines, {len(cycles)} cycles, {len(reads)} private reads")
