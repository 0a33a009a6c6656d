"""A program as data: a team, what its models and tools will do, and what its users do to it.

To cover a new feature, add its data here, draw it in `strategies`, act it out in `cast` or
`world`, and say in `checks` what must hold. Numbers that pick an agent, handle or asker wrap
around, so that every program is a valid one.
"""

from attrs import Factory, frozen

from retinue import Restart

# What a turn does.


@frozen
class Time:
    """Work that takes `seconds`, and then `unwind` more that no cancel can cut short."""

    seconds: float = 0
    unwind: float = 0


@frozen
class Step:
    """One request. `reply` is tool calls, or "answer", "failure", "refusal" or "crash"."""

    reply: tuple | str
    time: Time = Time()


@frozen
class Work:
    """A call of an ordinary tool. `ending` is "result", "error", "fatal" or "grouped fatal"."""

    time: Time = Time()
    ending: str = "result"


@frozen
class Delegate:
    """A call of a subagent."""

    steps: tuple[Step, ...] = ()


@frozen
class Consult:
    """A call of a tool that asks a long-lived agent or, if not `owned`, sends to it and waits."""

    agent: int
    steps: tuple[Step, ...] = ()
    owned: bool = True


# What users do.


@frozen
class Send:
    agent: int
    steps: tuple[Step, ...] = ()


@frozen
class Ask:
    agent: int
    steps: tuple[Step, ...] = ()


@frozen
class CancelHandle:
    handle: int


@frozen
class CancelAsker:
    asker: int


@frozen
class Clear:
    agent: int


@frozen
class Stop:
    agent: int


@frozen
class Remove:
    agent: int


@frozen
class Leave:
    """Leave the supervisor "normally", by "exception" or by "cancel"."""

    how: str


@frozen
class Pause:
    seconds: float = 0


# The whole.


@frozen
class Member:
    """An agent. Its turns have `timeout`, and its lifespan takes `teardown` seconds to leave."""

    timeout: float | None = None
    teardown: float = 0
    grouped: bool = False


@frozen
class Program:
    """`interruption` is one more action, done after that many steps of trio's scheduler."""

    actions: tuple
    interruption: tuple[int, object] | None = None
    team: tuple[Member, ...] = (Member(),)
    subagent: Member = Member()
    strategy: str = "one_for_one"
    group_strategy: str = "one_for_one"
    restart: Restart = Factory(Restart)
    drain_timeout: float | None = None
    seed: int = 0
