"""The lines at the foot of a terminal that are drawn again and again."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.live import Live


class Canvas:
    """On stderr. Draw nothing while it `is_paused`."""

    def __init__(self) -> None:
        self.console = Console(stderr=True)
        self._live: Live | None = None
        self._pauses = 0

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    def draw(self, frame: RenderableType) -> None:
        if self._live is None:
            self._live = Live(
                console=self.console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.start()
        self._live.update(frame, refresh=True)

    def erase(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the screen to someone else."""
        self.erase()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
