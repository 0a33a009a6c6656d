"""What a docstring tells a model about a tool and its parameters."""

import inspect
import re
from typing import Any

# The parser drops sections that it does not know, such as a warning, so cut these out instead.
_PARAMETER_SECTIONS = re.compile(
    r"""
      ^(Args|Arguments|Parameters|Params):[ ]*\n ([ ]+.*\n?|\n)*     # Google
    | ^Parameters\n-+\n (?s:.*?) (?=^\S.*\n-+$|\Z)                   # NumPy
    | ^[:@](param|type)[ ].*\n? ([ ]+.*\n?)*                         # Sphinx, Epydoc
    """,
    re.MULTILINE | re.VERBOSE,
)


def read_docstring(target: Any) -> tuple[str, dict[str, str]]:
    """The description of a function or callable object, and those of its parameters."""
    text = _docstring(target)
    if not _PARAMETER_SECTIONS.search(text):
        return text, {}
    import docstring_parser

    # The parser would misread a section on the first line as a summary.
    parsed = docstring_parser.parse(f"\n{text}")
    parameters = {each.arg_name: each.description for each in parsed.params if each.description}
    return (_PARAMETER_SECTIONS.sub("", text).strip() if parameters else text), parameters


def _docstring(target: Any) -> str:
    if inspect.isroutine(target):
        return inspect.getdoc(target) or ""
    text = inspect.cleandoc(target.__call__.__doc__ or target.__doc__ or "")
    generated = text.startswith(f"{type(target).__name__}(")  # by `dataclass`
    return "" if generated else text
