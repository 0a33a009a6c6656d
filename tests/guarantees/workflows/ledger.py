"""What really happened in a play, written down with no help from Retinue."""

from collections import Counter, defaultdict

from attrs import Factory, define


@define(eq=False)
class Pass:
    """One call of a workflow's function by a worker, with those of the copies that it asks."""

    process: object
    version: int
    sightings: list = Factory(list)
    relied_on: int = 0

    def rely_on(self, count):
        """The function had seen so many outcomes when it asked for an effect that has now begun."""
        self.relied_on = max(self.relied_on, count)


@define
class Sighting:
    """An outcome that the function saw: of an action, or of the plain code around some."""

    during: Pass
    index: int
    run: str
    node: object
    state: str
    value: object
    at: float

    @property
    def is_firm(self):
        """Whether it may never change. Until it is relied on, a crash may lose it."""
        is_safe = not self.during.process.has_lost_writes and self.state != "cut"
        return is_safe or self.index < self.during.relied_on


@define
class Given:
    """A signal that was accepted while `run` was the latest that its address had begun."""

    value: int
    run: str
    at: float


class Ledger:
    def __init__(self):
        self.calls = defaultdict(list)  # By a function's or tool's key: how each call of it ended.
        self.sightings = defaultdict(list)
        self.entered = {}  # By run and key: when the function first came to the action.
        self.requests = Counter()
        self.failed = set()
        self.running = {}  # By address: its latest run.
        self.wanted = {}  # By run and key: a wait's address, and its signal until it has one.
        self.given = defaultdict(list)  # By address and signal.
        self.taken = set()

    def see(self, during, run, key, node, state, value, at):
        if not during.process.is_dead:
            sighting = Sighting(during, len(during.sightings), run, node, state, value, at)
            during.sightings.append(sighting)
            self.sightings[key].append(sighting)
