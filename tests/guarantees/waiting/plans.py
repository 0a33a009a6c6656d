"""Programs whose turns wait, as data, and how a seed draws one.

A `When` is a number of seconds, or the next time that some worker is about to do a named thing. The
worker is then held up for a moment, so that whatever was planned for then gets in ahead of it.
"""

from itertools import count
from random import Random

from attrs import frozen

MOMENTS = ("parking", "waking", "asking", "withdrawing", "settling")
AGENTS = ("a", "b", "c")
TIMEOUT = 5  # This is the timeout of each call, turn and subagent that has one.


@frozen
class Sign:
    """A tool that returns `Later` after `seconds`. Each answer is a `When` and a kind of result."""

    number: int
    seconds: float = 0
    is_timed: bool = False
    answers: tuple = ()
    is_idempotent: bool = False


@frozen
class Pay:
    """A tool that needs approval. Each answer is a `When` and "allow", "edit" or "deny"."""

    number: int
    is_timed: bool = False
    answers: tuple = ()


@frozen
class Work:
    number: int
    seconds: float = 0
    is_fatal: bool = False


@frozen
class Batch:
    """Its items are all `Sign` or all `Pay`, and two of them run at a time."""

    items: tuple


@frozen
class Transfer:
    pass


@frozen
class Turn:
    """Each step is a tuple of calls. As a call, it is that of a peer or else of a subagent."""

    number: int
    steps: tuple = ()
    agent: str | None = None
    is_timed: bool = False
    fails_once: bool = False  # The model fails after the steps, and a user retries.

    @property
    def prompt(self):
        return f"task {self.number}"

    def calls(self):
        """All that are planned beneath it."""
        for each in (call for step in self.steps for call in step):
            yield from each.items if isinstance(each, Batch) else [each]
            if isinstance(each, Turn):
                yield from each.calls()


@frozen
class Send:
    turn: Turn
    delay: float = 0


@frozen
class Trouble:
    """A user's "cancel", "clear", "interrupt", "steer" or "stop", or one of `FAULTS`."""

    when: float | str
    what: str
    target: int = 0


FAULTS = ("shutdown", "drain", "kill", "outage")


@frozen
class Program:
    sends: tuple
    troubles: tuple = ()
    timed_agents: tuple = ()
    factory_seconds: float = 0
    max_running: int = 10
    seed: int = 0

    def everything(self):
        return [each for send in self.sends for each in (send.turn, *send.turn.calls())]

    @property
    def is_calm(self):
        """Whether nothing may cut a call short."""
        cuts = [
            each.is_timed if isinstance(each, Turn) else getattr(each, "is_fatal", False)
            for each in self.everything()
        ]
        gentle = all(each.what in ("steer", "stop") for each in self.troubles)
        return gentle and not self.timed_agents and not any(cuts)


def draw(seed):
    random, numbers = Random(seed), count(1)
    is_calm = random.random() < 0.2

    def pick(*choices):
        return random.choice(choices)

    def chance(share):
        return random.random() < share

    def when():
        return pick(0, 0.5, 3, 4, TIMEOUT, TIMEOUT, 7, *MOMENTS)

    def answers(*kinds):
        first = when()
        return tuple((pick(first, when()), pick(*kinds)) for _ in range(pick(0, 1, 1, 2, 3)))

    def sign():
        kinds = "value", "value", "value", "error", "misshapen"
        return Sign(next(numbers), pick(0, 0, 1), chance(0.3), answers(*kinds), chance(0.3))

    def pay():
        return Pay(next(numbers), chance(0.3), answers("allow", "edit", "deny"))

    def work():
        return Work(next(numbers), pick(0, 1, 4, 6), not is_calm and chance(0.3))

    def batch(item):
        return Batch(tuple(item() for _ in range(pick(1, 3))))

    def call(depth):
        if depth and chance(0.45):
            return turn(depth - 1, pick(None, None, None, *AGENTS))
        return pick(sign, sign, sign, pay, pay, work, lambda: batch(pick(sign, pay)), Transfer)()

    def turn(depth, agent, fails_once=False):
        steps = [tuple(call(depth) for _ in range(pick(1, 1, 2, 3))) for _ in range(pick(1, 1, 2))]
        is_timed = agent is None and not is_calm and chance(0.3)
        return Turn(next(numbers), tuple(steps), agent, is_timed, fails_once)

    def ring():
        """Turns that each wait for a person, and then for the next of them."""
        agents = random.sample(AGENTS, pick(2, 3))
        for agent, following in zip(agents, agents[1:] + agents[:1], strict=True):
            asks = Turn(next(numbers), pick((), ((sign(),),)), following)
            yield Send(Turn(next(numbers), (*pick((), ((sign(),),)), (asks,)), agent))

    sends = ring() if chance(0.2) else [
        Send(turn(2, pick(*AGENTS), chance(0.15)), pick(0, 0, 0, 3)) for _ in range(pick(1, 1, 2))
    ]  # fmt: skip
    kinds = ("steer", "stop")
    if not is_calm:
        kinds += ("cancel", "cancel", "clear", "interrupt", "interrupt", "interrupt", *FAULTS * 2)
    return Program(
        tuple(sends),
        tuple(Trouble(when(), pick(*kinds), pick(0, 1)) for _ in range(pick(0, 1, 2, 3))),
        () if is_calm else tuple(agent for agent in AGENTS if chance(0.15)),
        pick(0, 0, 0, 1.5),
        pick(10, 10, 1),
        seed,
    )
