"""The displays that redraw a terminal."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import trio
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.text import Text

from retinue.cli.terminal import excerpt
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
        self._console = Console(stderr=True)
        self._progress = Progress(name, trio.current_time())
        self._live: Live | None = None
        self._is_paused = False

    def show(self, event: Event) -> None:
        self._progress.apply(event, trio.current_time())

    async def animate(self) -> None:
        while True:
            await trio.sleep(_FRAME_SECONDS)
            if not self._is_paused:
                self._redraw()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._erase()
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def close(self) -> None:
        self._erase()
        if self._progress.main.status != "running":
            self._console.print(*self._tree(_MAX_HEIGHT), "", sep="\n")

    def _frame(self) -> RenderableType:
        return Group(*self._tree(_MAX_HEIGHT))

    def _tree(self, height: int) -> list[Text]:
        width, rows = self._console.size
        # The margin is for the "^C" that a terminal echoes, which must not start a new line.
        size = min(width - 3, _MAX_WIDTH), max(2, min(rows - 2, height))
        return draw(self._progress, trio.current_time(), *size)

    def _redraw(self) -> None:
        frame = self._frame()
        if self._live is None:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(frame, refresh=True)

    def _erase(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None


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
        self._erase()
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
            self._erase()
            self._console.print()
            self._console.print(rendered(markdown))


def _list(calls: tuple[ToolCall, ...]) -> list[Text]:
    """A line for each call, or for each tool if there are many."""
    if len(calls) <= 5:
        rows = [(call.name, summary(call)) for call in calls]
    else:
        rows = [(name, f"x {n}") for name, n in Counter(call.name for call in calls).items()]
    return [Text.assemble((f"• {excerpt(name)} ", "cyan"), (rest, "dim")) for name, rest in rows]
