"""A program: what some workflows do, and what happens to them meanwhile. Its seed fixes it all."""

from itertools import count
from random import Random

from attrs import frozen

MOMENTS = ("parking", "waking", "asking", "withdrawing", "settling")
SIGNALS = ("x", "y")
ALWAYS = 99


@frozen
class Run:
    """Its function raises the first `fails` times."""

    n: int
    seconds: float = 0
    fails: int = 0
    is_idempotent: bool = False
    retries: int = 0
    timeout: float | None = None


@frozen
class Wait:
    n: int
    signal: str
    timeout: float | None = None


@frozen
class Sleep:
    n: int
    seconds: float


@frozen
class AskAgent:
    n: int
    is_hosted: bool
    tools: tuple[str, ...]
    fails_once: bool = False
    requests: int | None = None


@frozen
class AskFlow:
    """`at` is `None` for a copy, "own" for an address of its own, or that of another send."""

    n: int
    at: str | None
    body: object


@frozen
class Map:
    n: int
    count: int
    width: int
    body: object
    bad_item: int | None = None


@frozen
class Steps:
    """If it `changes`, each version of the code has its own choice and order of them."""

    n: int
    parts: tuple
    changes: bool = False


@frozen
class Together:
    n: int
    parts: tuple


@frozen
class Race:
    n: int
    parts: tuple


@frozen
class Try:
    n: int
    body: object
    handler: object
    cleanup: object


@frozen
class Hurry:
    """A timeout of the host's own."""

    n: int
    seconds: float
    body: object


@frozen
class Send:
    id: str
    body: object
    requests: int | None = None


@frozen
class Trouble:
    when: float | str
    what: str
    target: int = 0


@frozen
class Program:
    seed: int
    sends: tuple[Send, ...]
    troubles: tuple[Trouble, ...] = ()

    @property
    def changes(self):
        return any(isinstance(node, Steps) and node.changes for node in self.nodes())

    def nodes(self):
        left = [send.body for send in self.sends]
        while left:
            yield (node := left.pop())
            below = [getattr(node, name, None) for name in ("body", "handler", "cleanup")]
            left += filter(None, [*below, *getattr(node, "parts", ())])


def draw(seed, size=12, has_faults=True):
    return _Dice(seed, size).program(has_faults)


class _Dice:
    def __init__(self, seed, size):
        self._seed, self._random, self._numbers = seed, Random(seed), count(1)
        self._pick, self._size = self._random.choice, size
        self._changes, self._ids = self._one_in(3), self._pick(("a", "a", "ab"))

    def _one_in(self, many):
        return self._random.randrange(many) == 0

    def program(self, has_faults):
        sends = []
        for id in self._ids:
            self._id, self._left = id, self._size // len(self._ids)
            # The end is a wait and a call, so that all before it is replayed and then relied on.
            parts = [self._top() for _ in range(self._pick((1, 2, 3)))]
            parts += Sleep(next(self._numbers), 5), Run(next(self._numbers))
            body = Steps(next(self._numbers), tuple(parts))
            sends.append(Send(self._id, body, self._pick((None, None, None, 3))))
        faults = ["kill", "kill", "drain", "drain", "stop", "outage", "cancel", "clear"]
        kinds = [self._pick(faults) for _ in range(self._pick((0, 1, 2, 3)) * has_faults)]
        kinds += [self._pick(("signal", "signal", "twice", "wrong")) for _ in range(5)]
        times = (0, 0, 0.5, 1, 1, 2, 3, 5, 6, 8, 13, *MOMENTS)
        troubles = [Trouble(self._pick(times), kind, self._pick((0, 1))) for kind in kinds]
        return Program(self._seed, tuple(sends), tuple(troubles))

    def _top(self):
        if self._one_in(10):
            parts = tuple(self._action() for _ in range(2))
            body = Steps(next(self._numbers), parts)
            return Hurry(next(self._numbers), self._pick((0.37, 2.37, 6.37)), body)
        node = self._node(3)
        return node if self._one_in(3) else Try(next(self._numbers), node, self._action(), None)

    def _node(self, depth):
        if depth == 0 or self._left <= 0 or self._one_in(5):
            return self._action()
        n, pick = next(self._numbers), self._pick

        def some():
            return tuple(self._node(depth - 1) for _ in range(pick((2, 2, 3))))

        match pick(("steps", "steps", "together", "race", "race", "map", "try", "flow")):
            case "steps":
                return Steps(n, some(), self._changes)
            case "together":
                return Together(n, some())
            case "race":
                return Race(n, some())
            case "map":
                self._left -= 3
                shape = pick((0, 2, 3, 3)), pick((1, 2, 8))
                return Map(n, *shape, self._node(depth - 1), pick((None, None, 0, 1)))
            case "try":
                cleanup = Run(next(self._numbers), pick((0, 1)))
                handler = pick((None, self._action()))
                return Try(n, self._node(depth - 1), handler, pick((cleanup, cleanup, None)))
        return AskFlow(n, pick((None, "own")), self._node(depth - 1))

    def _action(self):
        n, pick = next(self._numbers), self._pick
        self._left -= 1
        match pick(("run", "run", "run", "again", "wait", "wait", "sleep", "agent", "agent")):
            case "run":
                return Run(
                    n, pick((0, 0, 1, 1, 3)), self._one_in(6), timeout=pick((None,) * 5 + (2,))
                )
            case "again":
                fails, retries = pick((0, 1, 2, ALWAYS)), pick((0, 1, 3))
                return Run(n, pick((0, 1, 3)), fails, True, retries, pick((None, None, 2)))
            case "wait":
                return Wait(n, pick(SIGNALS), pick((None, None, 1, 5)))
            case "sleep":
                return Sleep(n, pick((0, 1, 1, 5)))
        if len(self._ids) > 1 and self._one_in(2):
            return AskFlow(n, self._ids.replace(self._id, ""), Run(next(self._numbers)))
        tools = tuple(pick(("work", "pay")) for _ in range(pick((0, 1, 2))))
        return AskAgent(n, self._one_in(3), tools, self._one_in(6), pick((None, None, 1, 2)))
