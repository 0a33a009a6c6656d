"""What is given to a run from outside, and the turn that keeps it."""

import os
from hashlib import sha256

from retinue.actors.mailbox import Job
from retinue.agents.actions import SIGNAL, Arrived
from retinue.agents.turn import ActiveTurn
from retinue.checks import check_type, invalid, shown
from retinue.messages.text import clean
from retinue.workflows.values import written

MAX_NAME_CHARS = 1000


def check_name(what: str, name: object) -> None:
    if not isinstance(name, str) or not name or clean(name) != name:
        raise invalid(f"The name of {what} must be text, and not {shown(name)}.")
    if len(name) > MAX_NAME_CHARS:
        raise invalid(
            f"The name of {what} may have {MAX_NAME_CHARS:,} characters, and {name[:40]!r}… has "
            f"{len(name):,}."
        )


def signal_of(name: str, value: object, key: str | None) -> Arrived:
    """A signal as it is kept. Those with one name and key have one id."""
    check_name("a signal", name)
    if key is None:
        mark = os.urandom(16).hex()
    else:
        check_type("key", key, str)
        mark = sha256(ascii((name, key)).encode()).hexdigest()[:32]
    try:
        return Arrived(SIGNAL + mark, name, written(value))
    except ValueError as error:
        raise invalid(f"The value of the signal {name!r} cannot be stored: {error}.") from None


def keeper_of(job: Job) -> ActiveTurn:
    """The turn that keeps a run's arrivals: that of the agent which it is a subagent of, if any."""
    turn: ActiveTurn = job.work
    while (owner := turn.job.cell.owner) and isinstance(above := owner.job.work, ActiveTurn):
        if above.journal is not turn.journal:
            break
        turn = above
    return turn
