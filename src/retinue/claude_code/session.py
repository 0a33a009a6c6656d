"""What a conversation keeps from one process to the next."""

import msgspec

from retinue.claude_code.frames import Frame


class Session(msgspec.Struct):
    """Plain data: an agent that is given it carries the conversation on."""

    id: str | None = None
    saved: bool = False
    """Whether the program must have it on disk. One that was killed early may not."""
    usd: float = 0.0
    """The running total that the program last reported."""
    shared: bool = False
    """Whether other agents start from the same id, so that this one must branch off."""

    def flags(self) -> list[str]:
        if self.id is None:
            return []
        return [f"--resume={self.id}", *(["--fork-session"] if self.shared else [])]

    def adopt(self, id: str) -> None:
        if id and id != self.id:
            self.id, self.shared = id, False

    def forget_if_never_saved(self, result: Frame) -> bool:
        """Start anew if a run failed only for want of a conversation that had hardly begun."""
        missing = result.get("startup_failure_reason") == "resume_target_not_found"
        if missing and self.id is not None and not self.saved:
            self.id = None
            return True
        return False
