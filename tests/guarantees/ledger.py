"""What really happened, written down by the test's own models and tools, never by Retinue."""

import re

from attrs import Factory, define

SETTLED = ("done", "failed", "aborted")


@define(eq=False)
class Entry:
    """One turn that somebody wanted. `prompt` is its input, by which the model knows it."""

    prompt: str
    steps: list
    actor: str | None  # a subagent's name is known from its first request
    owner: "Entry | None"
    is_subagent: bool = False
    children: list = Factory(list)
    running: int = 0  # requests and tools
    tokens: int = 0
    requests: int = 0
    calls: dict = Factory(dict)  # the id of each call that ran, and its result if it gave one
    ended: bool = False
    handle: object = None
    first_settled_as: str | None = None
    must_abort: bool = False
    outcome: object = None

    @property
    def secret(self):
        """A marker for all of this turn's conversation but its input and its answer."""
        return f"secret({self.prompt})"

    def family(self):
        """This turn and all that it owns."""
        return [self, *(entry for child in self.children for entry in child.family())]


@define
class Ledger:
    entries: dict = Factory(dict)  # by prompt
    alive: set = Factory(set)  # the actors that are inside their lifespan
    current: dict = Factory(dict)  # each actor's turn
    waits: list = Factory(list)  # (waiter, target) for each tool that waits for an agent
    faults: list = Factory(list)

    def open(self, steps, actor=None, owner=None):
        entry = Entry(f"task {len(self.entries)}", list(steps), actor, owner, actor is None)
        self.entries[entry.prompt] = entry
        if owner is not None:
            owner.children.append(entry)
        return entry

    def expect(self, holds, fault):
        """Note a fault. An `assert` inside a tool or callback would be swallowed as its failure."""
        if not holds:
            self.faults.append(fault)

    def actors_quoted_in(self, thing):
        """Whose conversations show in a value."""
        prompts = re.findall(r"secret\((task \d+)\)", repr(thing))
        return {self.entries[prompt].actor for prompt in prompts}
