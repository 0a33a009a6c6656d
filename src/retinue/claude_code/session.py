"""What a conversation keeps from one process to the next. It is all in the agent's records."""

import re

from msgspec.structs import replace

from retinue.agents.records import Linked
from retinue.agents.turn import ActiveTurn
from retinue.claude_code.frames import Frame

# Any other id might not fit on a command line, and then no later process could start.
_ID = re.compile(r"[ -~]{1,1000}")


class Session:
    """One turn's view of the program's session, which began as `origin` if that is given.

    An origin that other agents may start from too is `shared`, and this one then branches off.
    """

    def __init__(self, turn: ActiveTurn, origin: str | None, *, shared: bool) -> None:
        self._turn = turn
        self._origin = origin
        self._shared = shared

    @property
    def link(self) -> Linked:
        return self._turn.conversation.link or Linked()

    def record(self, **changes: object) -> None:
        if (link := replace(self.link, **changes)) != self.link:
            self._turn.commit(link)

    def flags(self) -> list[str]:
        if self.link.session_id is not None:
            return [f"--resume={self.link.session_id}"]
        if self._origin is None:
            return []
        return [f"--resume={self._origin}", *(["--fork-session"] if self._shared else [])]

    def adopt(self, id: str) -> None:
        if _ID.fullmatch(id):
            self.record(session_id=id, saved=self.link.saved or id == self._origin)

    async def announce_prompt(self) -> None:
        """The program may act on a prompt at once, so the store must hear of it first (G7)."""
        journal = self._turn.journal
        if journal is not None:
            await journal.proceed()
            self.record(unanswered=self._turn.job.id)
            await journal.sync()

    def forget_if_never_saved(self, result: Frame) -> bool:
        """Start anew if a run failed only for want of a conversation that had hardly begun."""
        missing = result.get("startup_failure_reason") == "resume_target_not_found"
        if missing and self.link.session_id is not None and not self.link.saved:
            self.record(session_id=None)
            return True
        return False
