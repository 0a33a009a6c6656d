"""Long output, a page at a time."""

from collections.abc import Iterable, Iterator

from retinue.messages.secrets import redact
from retinue.tools.tool import CallFailed

PAGE_CHARS = 30_000


def page_of(lines: Iterable[str], number: int, *, empty: str) -> str:
    """Takes no more of `lines` than the page needs."""
    page: list[str] = []
    current, size = 1, 0
    for piece in _pieces(lines):
        if size + len(piece) > PAGE_CHARS:
            if current == number:
                return "\n".join([*page, f"[There is more. Call again with page={number + 1}.]"])
            current, size = current + 1, 0
        size += len(piece) + 1
        if current == number:
            page.append(piece)
    if current != number:
        raise CallFailed(f"There is no page {number}. The last is page {current}.")
    return "\n".join(page) or empty


def _pieces(lines: Iterable[str]) -> Iterator[str]:
    for line in lines:
        # A key that is cut in two could no longer be recognised.
        whole = redact(line) if len(line) > PAGE_CHARS else line
        for start in range(0, len(whole), PAGE_CHARS):
            yield whole[start : start + PAGE_CHARS]
