"""The displays that redraw a terminal."""

from collections import Counter
from contextlib import AbstractContextManager

import trio
from rich.console import Group, RenderableType
from rich.segment import SegmentLines
from rich.text import Text

from retinue.cli.terminal import excerpt
from retinue.cli.views.canvas import Canvas
from retinue.cli.views.markdown import rendered, split_finished
from retinue.cli.views.progress import Progress, summary
from retinue.cli.views.tree import draw
from retinue.cli.views.view import View, is_main, unsaid
from retinue.messages.events import Event, StepCompleted, TextDelta
from retinue.messages.parts import ToolCall

_FRAME_SECONDS = 0.1
_MAX_WIDTH = 110
_MAX_HEIGHT = 20


class LiveTree(View):
    """The tree of agents on stderr. Its last frame stays on the screen."""

    def __init__(self, name: str) -> None:
        self._canvas = Canvas()
        self._console = self._canvas.console
        self._progress = Progress(name, trio.current_time())

    def show(self, event: Event) -> None:
        self._progress.apply(event, trio.current_time())

    async def animate(self) -> None:
        while True:
            await trio.sleep(_FRAME_SECONDS)
            if not self._canvas.is_paused:
                self._canvas.draw(self._frame())

    def paused(self) -> AbstractContextManager[None]:
        return self._canvas.paused()

    def close(self) -> None:
        self._canvas.erase()
        if self._progress.main.status != "running":
            self._console.print(*self._tree(_MAX_HEIGHT), "", sep="\n")

    def _frame(self) -> RenderableType:
        return Group(*self._tree(_MAX_HEIGHT))

    def _tree(self, height: int) -> list[Text]:
        width, rows = self._console.size
        # The margin is for the "^C" that a terminal echoes, which must not start a new line.
        size = min(width - 3, _MAX_WIDTH), max(2, min(rows - 2, height))
        return draw(self._progress, trio.current_time(), *size)


class LiveChat(LiveTree):
    """The main agent's Markdown, printed block by block, above a tree that does not stay."""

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
                self._unprinted += unsaid(message, self._said)
                self._finish_step()
                if message.calls:
                    self._console.print("", *_list(message.calls), sep="\n", no_wrap=True)

    def close(self) -> None:
        self._finish_step()

    def _finish_step(self) -> None:
        self._canvas.erase()
        self._print(self._unprinted)
        self._said, self._unprinted = [], ""

    def _frame(self) -> RenderableType:
        finished, self._unprinted = split_finished(self._unprinted)
        self._print(finished)
        tree = self._tree(self._console.height // 2)
        if not self._unprinted.strip():
            return Group("", *tree)
        room = max(1, self._console.height - len(tree) - 4)
        lines = self._console.render_lines(rendered(self._unprinted), pad=False)
        return Group("", SegmentLines(lines[-room:], new_lines=True), "", *tree)

    def _print(self, markdown: str) -> None:
        if markdown.strip():
            self._canvas.erase()
            self._console.print()
            self._console.print(rendered(markdown))


def _list(calls: tuple[ToolCall, ...]) -> list[Text]:
    """A line for each call, or for each tool if there are many."""
    if len(calls) <= 5:
        rows = [(call.name, summary(call)) for call in calls]
    else:
        rows = [(name, f"x {n}") for name, n in Counter(call.name for call in calls).items()]
    return [Text.assemble((f"• {excerpt(name)} ", "cyan"), (rest, "dim")) for name, rest in rows]
