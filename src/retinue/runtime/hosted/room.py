"""Which hosted turns are at work in this process, and whether another may start."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from retinue.runtime.hosted.residents import Kind

if TYPE_CHECKING:
    from retinue.runtime.hosted.runner import Runner


class Room:
    """A turn that waits for a person or an address takes none, or such waits could deadlock.

    A suspect, which may be what kills its workers, has all the room to itself.
    """

    def __init__(self) -> None:
        self._busy: defaultdict[str, set[Runner]] = defaultdict(set)  # by kind
        self._suspects: set[Runner] = set()  # among the busy
        self._admitted: Runner | None = None

    def free_for(self, kind: Kind) -> int:
        return 0 if self._suspects else kind.max_running - len(self._busy[kind.name])

    def count(self, runner: Runner, *, at_work: bool) -> bool:
        """Count a turn as it now is, and say whether that is a change."""
        busy, is_suspect = self._busy[runner.kind.name], at_work and runner.is_suspect
        if (at_work, is_suspect) == (runner in busy, runner in self._suspects):
            return False
        (busy.add if at_work else busy.discard)(runner)
        (self._suspects.add if is_suspect else self._suspects.discard)(runner)
        return True

    def suspects(self, runner: Runner) -> bool:
        return runner in self._suspects

    def admit(self, suspect: Runner) -> bool:
        """Let a suspect start, unless anything else is at work."""
        others = sum(map(len, self._busy.values())) - len(self._suspects)
        if others or self._admitted in self._suspects:
            return False
        self._admitted = suspect
        return True
