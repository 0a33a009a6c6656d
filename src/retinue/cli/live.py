"""The displays that redraw a terminal, and the rendering of a model's Markdown."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import ClassVar

import trio
from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.markdown import CodeBlock, Markdown, MarkdownElement
from rich.segment import SegmentLines
from rich.syntax import Syntax
from rich.text import Text

from retinue.cli.display import Canvas, Display, is_main, remaining_text
from retinue.cli.terminal import as_prose, excerpt
from retinue.cli.tree import Tree, brief_arguments
from retinue.messages.events import Event, StepCompleted, TextDelta
from retinue.messages.parts import ToolCall

_FRAME_SECONDS = 0.1
_MAX_WIDTH = 110
_MAX_HEIGHT = 20

# With HTML on, rich would drop the end of `List<T>`. It would also hide the addresses of
# images and references.
_PARSER = MarkdownIt("js-default").disable(["entity", "image", "reference"])


class LiveTree(Display):
    """Draws the tree of agents on stderr. Its last frame stays on the screen."""

    def __init__(self, name: str) -> None:
        self._canvas = Canvas()
        self._console = self._canvas.console
        self._tree = Tree(name, trio.current_time())

    def show(self, event: Event) -> None:
        self._tree.apply(event, trio.current_time())

    async def animate(self) -> None:
        while True:
            await trio.sleep(_FRAME_SECONDS)
            if not self._canvas.is_paused:
                self._canvas.draw(self._frame())

    def paused(self) -> AbstractContextManager[None]:
        return self._canvas.paused()

    def close(self) -> None:
        self._canvas.erase()
        if self._tree.has_ended:
            self._console.print(*self._tree_lines(_MAX_HEIGHT), "", sep="\n")

    def _frame(self) -> RenderableType:
        return Group(*self._tree_lines(_MAX_HEIGHT))

    def _tree_lines(self, height: int) -> list[Text]:
        width, rows = self._console.size
        # The margin is for the "^C" that a terminal echoes, which must not start a new line.
        size = min(width - 3, _MAX_WIDTH), max(2, min(rows - 2, height))
        return self._tree.draw(trio.current_time(), *size)


class LiveChat(LiveTree):
    """Prints the main agent's Markdown block by block, above a tree that is erased at the end."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._said: list[str] = []
        self._unprinted = ""

    def show(self, event: Event) -> None:
        super().show(event)
        match event:
            case TextDelta(text=text) if is_main(event):
                self._said.append(text)
                self._unprinted += text
            case StepCompleted(message=message) if is_main(event):
                self._unprinted += remaining_text(message, self._said)
                self._finish_step()
                if message.calls:
                    self._console.print("", *_call_lines(message.calls), sep="\n", no_wrap=True)

    def close(self) -> None:
        self._finish_step()

    def _finish_step(self) -> None:
        self._canvas.erase()
        self._print(self._unprinted)
        self._said, self._unprinted = [], ""

    def _frame(self) -> RenderableType:
        finished, self._unprinted = _split_finished(self._unprinted)
        self._print(finished)
        tree = self._tree_lines(self._console.height // 2)
        if not self._unprinted.strip():
            return Group("", *tree)
        room = max(1, self._console.height - len(tree) - 4)
        lines = self._console.render_lines(render_markdown(self._unprinted), pad=False)
        return Group("", SegmentLines(lines[-room:], new_lines=True), "", *tree)

    def _print(self, markdown: str) -> None:
        if markdown.strip():
            self._canvas.erase()
            self._console.print()
            self._console.print(render_markdown(markdown))


def _call_lines(calls: tuple[ToolCall, ...]) -> list[Text]:
    """A line for each call, or for each tool if there are many."""
    if len(calls) <= 5:
        rows = [(call.name, brief_arguments(call)) for call in calls]
    else:
        rows = [(name, f"x {n}") for name, n in Counter(call.name for call in calls).items()]
    return [Text.assemble((f"• {excerpt(name)} ", "cyan"), (rest, "dim")) for name, rest in rows]


class _Code(CodeBlock):
    """A code block with no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme=self.theme, word_wrap=True)


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
    }


def render_markdown(text: str) -> Markdown:
    """Style the text, but obey and hide nothing in it. A link shows its address."""
    markdown = _Markdown("", code_theme="ansi_dark", hyperlinks=False)
    markdown.parsed = _PARSER.parse(as_prose(text))
    for token in (child for block in markdown.parsed for child in block.children or ()):
        token.content = as_prose(token.content)  # The parser decodes the %1B in an address.
        if token.type == "softbreak":
            token.type = "hardbreak"  # A model that starts a new line means it.
    return markdown


def _split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    lines = text.split("\n")
    tokens = _PARSER.parse(as_prose("\n".join(lines[:-1])))
    last = max((token.map[0] for token in tokens if token.level == 0 and token.map), default=0)
    return "\n".join(lines[:last]), "\n".join(lines[last:])
