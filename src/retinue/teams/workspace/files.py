"""The work of the file tools."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from retinue.messages.secrets import redact
from retinue.teams.workspace.folder import MAX_FILE_BYTES, Folder
from retinue.teams.workspace.pages import page_of
from retinue.tools.tool import CallFailed

_AROUND = 200  # the characters shown on each side of a match


def read(folder: Folder, path: str, from_line: int, page: int) -> str:
    lines = folder.lines(path)
    numbered = (f"{at}\t{line}" for at, line in enumerate(lines[from_line - 1 :], from_line))
    return page_of(numbered, page, empty=f"[The file has {len(lines)} lines.]")


def listing(folder: Folder, path: str, glob: str, page: int) -> str:
    return page_of(_matching(folder, path, glob), page, empty="[No files.]")


def search(folder: Folder, text: str, path: str, glob: str, page: int) -> str:
    hits = (hit for name in _matching(folder, path, glob) for hit in _hits(folder, name, text))
    return page_of(hits, page, empty="[No line has this text. It is not read as a pattern.]")


def write(folder: Folder, path: str, content: str) -> str:
    folder.write(path, content.encode())
    return f"Wrote {len(content)} characters to {path}."


def edit(folder: Folder, path: str, old: str, new: str, every: bool) -> str:
    try:
        text = folder.read(path).decode()
    except UnicodeDecodeError:
        raise CallFailed(f"{path!r} is not UTF-8, so an edit could damage it.") from None
    if "\r\n" in text and (old not in text or text.count("\n") == text.count("\r\n")):
        old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
    if (count := text.count(old)) == 0:
        raise CallFailed(f"{path!r} does not have that text. Copy it without the line numbers.")
    if count > 1 and not every:
        raise CallFailed(f"{path!r} has that text {count} times. Give more of it, or set every.")
    if len(text) + count * (len(new) - len(old)) > MAX_FILE_BYTES:
        raise CallFailed(f"{path!r} would pass the limit of {MAX_FILE_BYTES >> 20} MiB.")
    folder.write(path, text.replace(old, new).encode())
    return f"Changed {count} place{'s' * (count > 1)} in {path}."


def _matching(folder: Folder, path: str, glob: str) -> Iterator[str]:
    # Here `*` passes folders too, so `**/` adds nothing, and would demand a folder.
    glob = glob.removeprefix("./").replace("**/", "*") or "*"
    return (name for name in folder.walk(path) if fnmatchcase(f"/{name}", f"*/{glob}"))


def _hits(folder: Folder, name: str, text: str) -> Iterator[str]:
    try:
        lines = folder.lines(name)
    except (CallFailed, OSError):  # not text, or a link that leads outside
        return
    wanted = text.lower()
    for number, line in enumerate(lines, 1):
        if wanted in line.lower():
            shown = redact(line)  # before it is cut
            at = max(0, shown.lower().find(wanted))
            yield f"{name}:{number}: {shown[max(0, at - _AROUND) : at + len(text) + _AROUND]}"
