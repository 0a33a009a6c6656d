"""What is left out of a history when the provider will not take it whole.

Every request holds the whole history, so one refused file or one huge result would fail them all.
Providers seldom say which part is at fault, and a refused request is not billed. So the request is
made again with something left out, the smallest loss first. Each such attempt is a trial, and the
history changes only once the provider has accepted one. That proves what the failure was about: a
wrong option fails every trial, and so costs no content.

The input of the running turn is never left out, since an output without it could be a wrong one.
That turn fails, and the next may leave it out. Nothing about the trials is stored.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

import attrs
from msgspec.structs import replace

from retinue.messages.failures import Failure, ModelFailure, RefusalFailure, is_overflow
from retinue.messages.history import Snapshot
from retinue.messages.parts import (
    BYTES_PER_TOKEN,
    File,
    Message,
    Part,
    Text,
    ToolResult,
    estimate_tokens,
)
from retinue.models.protocols.codec import as_text

REFUSED_WITH = "was left out, because the request was refused with it"

_SHORTEST_CUT = 1000  # A text is never cut to fewer characters than this.
_FILE_GROUPS = 8  # More new files than this are tried a few at a time.

_CUT = "\n[The rest was left out, because the request was too large for the model.]"
_LEFT_OUT = "\n[The file {} " + REFUSED_WITH + ": {}]"

_NAMES_A_FILE = re.compile(
    r"image|audio|video|multi-?modal|\bvision|\bfile|pdf|document(?!ation)|mime|\bmedia"
    r"|content\[\]\.type",
    re.IGNORECASE,
)
_TOO_MANY = re.compile(r"too (many|much)|at most \d|up to \d|many-image|maximum (number|of \d)")
_NAMES_OTHER_THINGS = re.compile(
    r"tool(?!_result)|function|schema|temperature|max_\w*tokens|reasoning|thinking|parameter"
    r"|\bkey\b|credit|billing|quota|usage limit",
    re.IGNORECASE,
)

_Cause: TypeAlias = Literal["tokens", "bulk", "file", "unclear", "refusal"]


class _Piece(NamedTuple):
    """A text or a file. `file` is its position among a result's files, if it is one of those."""

    message: int
    part: int
    file: int | None
    size: int
    media_type: str | None  # A text has none, and neither has a file that is sent as text.
    name: str


_Trial: TypeAlias = dict[_Piece, int]
"""How much of each piece is kept."""


@attrs.define
class Recovery:
    """The trials that are left after a `failure`. The next request is the first of them."""

    failure: Failure
    causes: list[_Cause]
    trials: list[_Trial]

    def applied_to(self, history: Sequence[Message]) -> Snapshot:
        messages = list(history)
        reason = self.failure.message[:300]
        # The last comes first, so that taking a file out moves no piece that is still to come.
        for piece in sorted(self.trials[0], key=lambda each: -(each.file or 0)):
            parts = list(messages[piece.message].parts)
            parts[piece.part] = _reduced(parts[piece.part], piece, self.trials[0][piece], reason)
            messages[piece.message] = replace(messages[piece.message], parts=tuple(parts))
        return Snapshot(messages, {})

    @property
    def left_out(self) -> tuple[str, ...]:
        """The names of what the current trial leaves out."""
        return tuple(piece.name for piece in self.trials[0])

    @property
    def outlives_its_turn(self) -> bool:
        """Whether the next turn goes on with the trials, which a small budget could always cut off.

        It does not if the provider never blamed the content, as the true cause may be gone by then.
        """
        return not {"unclear", "refusal"} & set(self.causes)


def recover(
    failure: Failure, recovery: Recovery | None, messages: list[Message], added: list[Message]
) -> Recovery | Failure:
    """The next trial, or else the failure that ends the turn. `added` is the turn's messages."""
    if (cause := _cause_of(failure)) is None:
        return failure
    recovery = recovery or Recovery(failure, [], [{}])
    tried = recovery.trials.pop(0)
    if cause not in recovery.causes:  # One fault is out of the way, and has shown another.
        more = [tried | trial for trial in _trials(cause, messages, added)]
        if more and cause == "unclear":
            more.insert(0, tried)  # A failure that does not come twice was about no content.
        rest = [] if cause == "refusal" else recovery.trials
        if more or not rest:
            recovery = Recovery(failure, [*recovery.causes, cause], more + rest)
    return recovery if recovery.trials else recovery.failure


def is_about_a_file(failure: Failure, messages: list[Message]) -> bool:
    """Whether the provider may be refusing a file that it was sent, whatever status it gives."""
    parts = (part for message in messages for part in message.parts)
    return _cause_of(failure) is not None and any(
        isinstance(part, File) or (isinstance(part, ToolResult) and part.files) for part in parts
    )


def _cause_of(failure: Failure) -> _Cause | None:
    """What about the content a failure may be due to. Each provider has its own words."""
    if isinstance(failure, RefusalFailure):
        return "refusal"
    if not isinstance(failure, ModelFailure):
        return None
    status, message = failure.status, failure.message
    if is_overflow(failure):
        return "bulk" if status == 413 or "payload" in message else "tokens"
    if failure.type == "authentication" or (failure.retryable and status != 500):
        return None
    names_file, names_other = _NAMES_A_FILE.search(message), _NAMES_OTHER_THINGS.search(message)
    if status not in (400, 415, 422):
        # If a model takes no images, OpenRouter answers 404, and llama.cpp and Ollama 500.
        return "unclear" if names_file and status in (404, 500, None) else None
    if names_file and not names_other:
        return "bulk" if _TOO_MANY.search(message.lower()) else "file"
    return "unclear" if names_file or not names_other else None


def _trials(cause: _Cause, messages: list[Message], added: list[Message]) -> list[_Trial]:
    """What to leave out, in order. A piece is new if no response has followed it yet."""
    start = len(messages)
    while start and messages[start - 1].role != "assistant":
        start -= 1
    pieces = list(_pieces(messages, added))
    files = [piece for piece in pieces if piece.media_type is not None]
    new = [piece for piece in files if piece.message >= start]
    old = [piece for piece in files if piece.message < start]
    if cause == "refusal":  # It stands for its own turn, but must not be repeated in every turn.
        earlier = [piece for piece in new if messages[piece.message] not in added]
        return _without([earlier])

    largest = sorted(new, key=lambda piece: -piece.size)
    each_new = [largest[n::_FILE_GROUPS] for n in range(_FILE_GROUPS)]
    without_new = _without([*each_new, *_by_type(new), new])
    without_old = _without([old[: len(old) // 2], old])
    without_any = _without([*_by_type(files), files])
    if cause == "file":
        return _distinct(without_new + without_any)
    new_cuts = _cuts([p for p in pieces if p.media_type is None and p.message >= start])
    if cause == "unclear":  # It may also be an overflow, in words that we do not know.
        return _distinct(without_new + without_any + new_cuts)

    # A history that has only grown long is a compactor's work, so an old text must stand out.
    tenth = sum(map(estimate_tokens, messages[:start])) * BYTES_PER_TOKEN // 10
    texts = [p for p in pieces if p.media_type is None and (p.message >= start or p.size > tenth)]
    cuts = _cuts(texts)
    if texts and max(texts, key=lambda piece: piece.size).message >= start:
        cuts = new_cuts + cuts
    both = [dict.fromkeys(files, 0) | cut for cut in cuts]
    if cause == "tokens":
        return _distinct(cuts + without_new + without_old + without_any + both)
    return _distinct(without_old + without_new + without_any + cuts + both)


def _without(groups: list[list[_Piece]]) -> list[_Trial]:
    return [dict.fromkeys(group, 0) for group in groups if group]


def _by_type(files: list[_Piece]) -> list[list[_Piece]]:
    """A model may take images and no PDFs. The type with the fewest files comes first."""
    groups: dict[str, list[_Piece]] = {}
    for piece in files:
        groups.setdefault(str(piece.media_type).partition("/")[0], []).append(piece)
    return sorted(groups.values(), key=len)


def _cuts(texts: list[_Piece]) -> list[_Trial]:
    """Each trial keeps a quarter as much of the longest texts as the one before."""
    trials, keep = [], max((piece.size for piece in texts), default=0)
    while keep > _SHORTEST_CUT:
        keep = max(keep // 4, _SHORTEST_CUT)
        trials.append({piece: keep for piece in texts if piece.size > keep + 2 * len(_CUT)})
    return [trial for trial in trials if trial]


def _distinct(trials: list[_Trial]) -> list[_Trial]:
    return list({frozenset(trial.items()): trial for trial in trials}.values())


def _pieces(messages: list[Message], added: list[Message]) -> Iterator[_Piece]:
    """All that may be left out, which is neither the model's words nor this turn's input."""
    spared = set()
    own = [message for message in added if message.role == "user"]
    for position in reversed(range(len(messages))):
        if messages[position] in own:  # A compactor returns copies.
            own.remove(messages[position])
            spared.add(position)
    for position, message in enumerate(messages):
        for n, part in enumerate(() if position in spared else message.parts):
            if isinstance(part, File):
                yield _file_piece(position, n, None, part)
            elif isinstance(part, Text) and message.role == "user":
                yield _Piece(position, n, None, len(part.text), None, "the end of a message")
            elif isinstance(part, ToolResult):
                name = f"the end of a result of {part.name}"
                yield _Piece(position, n, None, len(part.content), None, name)
                yield from (_file_piece(position, n, *each) for each in enumerate(part.files))


def _file_piece(message: int, part: int, position: int | None, file: File) -> _Piece:
    name = file.name or file.media_type
    if as_text(file) is None:
        return _Piece(message, part, position, len(file.data), file.media_type, name)
    return _Piece(message, part, position, len(file.data), None, f"the end of {name}")


def _reduced(part: Part, piece: _Piece, keep: int, reason: str) -> Part:
    """The part with less of one piece, and a notice of that for the model."""
    notice = _LEFT_OUT.format(piece.name, reason)
    if isinstance(part, File):
        return _cut_file(part, keep) if keep else Text(notice)
    if isinstance(part, Text):
        return Text(part.text[:keep] + _CUT)
    assert isinstance(part, ToolResult)
    if piece.file is None:  # Notices of its files may have been added since it was measured.
        return replace(part, content=part.content[:keep] + _CUT + part.content[piece.size :])
    files = list(part.files)
    files[piece.file : piece.file + 1] = [_cut_file(files[piece.file], keep)] if keep else []
    return replace(part, content=part.content + ("" if keep else notice), files=tuple(files))


def _cut_file(file: File, keep: int) -> File:
    return replace(file, data=(file.data[:keep].decode(errors="ignore") + _CUT).encode())
