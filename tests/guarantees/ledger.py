"""What really happened, written down by the test's own models and tools, never by Retinue."""

import math
import re
from collections import Counter, defaultdict
from contextlib import contextmanager

from attrs import Factory, define

from retinue import Budget
from tests.guarantees.hosts import Trio
from tests.guarantees.program import Time

SETTLED = ("done", "failed", "aborted")


@define(eq=False)
class Purse:
    """One budget at one place, and what has been spent beneath it."""

    budget: Budget | None
    spent: Counter = Factory(Counter)

    def limit(self, what):
        limit = self.budget and getattr(self.budget, what)
        return float("inf") if limit is None else limit


@define(eq=False)
class Entry:
    """One turn that somebody wanted. `prompt` is its input, by which the model knows it."""

    prompt: str
    steps: list
    actor: str | None  # a subagent's name is known from its first request
    owner: "Entry | None"
    is_subagent: bool = False
    is_delegated: bool = False  # by a call of `subagent` or `peer`
    purses: set = Factory(set)  # every budget above it
    subagent_purse: Purse | None = None
    approver: str | None = None  # the nearest one: an agent's name, or "defer"
    children: list = Factory(list)
    running: int = 0  # requests and tools
    tokens: int = 0
    requests: int = 0
    calls: dict = Factory(dict)  # the id of each call that ran, and its result if it gave one
    ended: bool = False
    handle: object = None
    first_settled_as: str | None = None
    must_abort: bool = False
    cancelled_at: float = math.inf
    outcome: object = None

    @property
    def secret(self):
        """A marker for all of this turn's conversation but its input and its answer."""
        return f"secret({self.prompt})"

    def add_tokens(self, count):
        self.tokens += count
        for purse in self.purses:
            purse.spent["tokens"] += count

    def cancel(self, at):
        self.cancelled_at = min(self.cancelled_at, at)

    def first_cancel(self):
        """When a user or a tool first cancels this turn, or one that owns it."""
        return min(self.cancelled_at, self.owner.first_cancel() if self.owner else math.inf)

    def family(self):
        """This turn and all that it owns."""
        return [self, *(entry for child in self.children for entry in child.family())]


@define
class Ledger:
    host: object = Factory(Trio)
    entries: dict = Factory(dict)  # by prompt
    alive: set = Factory(set)  # the actors that are inside their lifespan
    current: dict = Factory(dict)  # each actor's turn
    waits: list = Factory(list)  # (waiter, target) for each tool that waits for an agent
    approved: set = Factory(set)  # the numbers of the planned calls that an approver allowed
    turn_ids: dict = Factory(dict)  # each actor's latest
    steers: dict = Factory(lambda: defaultdict(dict))  # by actor: each text, and its turn's id
    steered_in: dict = Factory(dict)  # for each text, how many rounds the guest had begun
    heard: set = Factory(set)  # the user messages that a model has seen
    dropped: dict = Factory(lambda: defaultdict(list))  # by actor: what compactors took out
    hurry: bool = False  # from here on nothing takes time, so no turn times out
    spendings: list = Factory(list)  # (entry, tokens, how many rounds the guest had begun)
    faults: list = Factory(list)

    def open(self, steps, actor=None, owner=None, prompt=None):
        prompt = prompt or f"task {len(self.entries)}"
        entry = Entry(prompt, list(steps), actor, owner, actor is None)
        self.entries[entry.prompt] = entry
        if owner is not None:
            owner.children.append(entry)
        return entry

    def turn_of(self, actor, messages):
        """The entry of the turn that `actor` is in."""
        prompt = next(m.text for m in reversed(messages) if m.text in self.entries)
        entry = self.current[actor] = self.entries[prompt]
        entry.actor = actor
        return entry

    def add_tokens(self, entry, count):
        entry.add_tokens(count)
        self.spendings.append((entry, count, self.host.guest_rounds))

    def tokens_on_their_way(self, purse):
        """Those that Retinue could not know of when it let in the request that is starting now.

        Under trio there are none. A guest did that in its last round, and is sure to know only of
        what was spent before the round before.
        """
        return sum(
            count
            for entry, count, rounds in self.spendings
            if rounds and rounds >= self.host.guest_rounds - 1 and purse in entry.purses
        )

    def steers_on_their_way(self):
        """Those that came after a guest's last round, when it made the request now starting."""
        now = self.host.guest_rounds
        return {text for text, rounds in self.steered_in.items() if rounds and rounds == now}

    def whole(self, actor, messages):
        """A history with all that was compacted away put back in front."""
        return [*self.dropped[actor], *messages]

    @contextmanager
    def running(self, entry):
        self.expect(not entry.ended, f"G2: work for {entry.prompt} starts after its end")
        entry.running += 1
        try:
            yield
        finally:
            entry.running -= 1

    async def take(self, entry, time):
        """A cancel must end the wait at once, or as soon as it begins."""
        time, began = Time() if self.hurry else time, self.host.now()
        with self.running(entry):
            try:
                await self.host.take(time.seconds, time.unwind)
            finally:
                late = self.host.now() - time.unwind - max(began, entry.first_cancel())
                self.expect(late < 1e-9, f"G2: {entry.prompt} went on for {late} s after a cancel")

    def expect(self, holds, fault):
        """Note a fault. An `assert` inside a tool or callback would be swallowed as its failure."""
        if not holds:
            self.faults.append(fault)

    def actors_quoted_in(self, thing):
        """Whose conversations show in a value."""
        prompts = re.findall(r"secret\((\w+ \d+)\)", repr(thing))
        return {self.entries[prompt].actor for prompt in prompts}
