"""The usual causes of a syntax error, which the parsers do not name."""

import re

DUPLICATE = "The key {!r} appears twice. Remove or rename one."

_CAUSES = [
    (r"^\s*```", "Remove the ``` lines of Markdown."),
    ("\xa0", "The line has a no-break space, as copied from a web page. Type a plain one."),
    ("[\u201c\u201d]", "The line has curly quotes. Type straight ones."),
]
_BY_FORMAT = {
    "YAML": [
        (r"^ *\t", "Indent with spaces, not tabs."),
        (r"^[ -]*\w+: +[^\"'{\[].*: ", "Put text that has a colon in quotes."),
        (r"[\[{].*\$\{", "Put ${NAME} in quotes."),
    ],
    "JSON": [
        (r"^\s*(//|/\*|#)", "JSON has no comments. Remove it, or use YAML."),
        (r"^\s*[\]}]|,\s*[\]}]", "If a comma comes before a closing bracket, remove it."),
    ],
}


def not_valid(format: str, problem: str, text: str, line: int | None) -> str:
    """Never quotes the line, which may hold a key."""
    written = "".join(text.split("\n")[line - 1 : line])[:1000] if line else ""
    causes = _CAUSES + _BY_FORMAT.get(format, [])
    hint = next((f" {advice}" for sign, advice in causes if re.search(sign, written)), "")
    if not hint and format == "YAML" and (at := text.find(":\xa0")) >= 0:  # noticed a line late
        line = text.count("\n", 0, at) + 1
        hint = f" Line {line} has a no-break space after its colon. Type a plain one."
    return f"This is not valid {format}: {problem}.{hint}"
