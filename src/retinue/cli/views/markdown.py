"""A model's Markdown, styled but with nothing in it obeyed or hidden."""

from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.syntax import Syntax

from retinue.cli.terminal import as_prose

# With HTML on, rich would drop the end of `List<T>`. It would also hide the addresses of
# images and references.
_PARSER = MarkdownIt("js-default").disable(["entity", "image", "reference"])


class _Code(CodeBlock):
    """With no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
    }


def rendered(text: str) -> Markdown:
    markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False)  # a link shows its address
    markdown.parsed = _PARSER.parse(as_prose(text))
    for token in (child for block in markdown.parsed for child in block.children or ()):
        token.content = as_prose(token.content)  # the parser decodes the %1B in an address
        if token.type == "softbreak":
            token.type = "hardbreak"  # a model that starts a new line means it
    return markdown


def print_markdown(text: str) -> None:
    Console().print(rendered(text))


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    lines = text.split("\n")
    tokens = _PARSER.parse(as_prose("\n".join(lines[:-1])))
    last = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return "\n".join(lines[:last]), "\n".join(lines[last:])
