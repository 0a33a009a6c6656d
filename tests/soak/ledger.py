"""The ledger of `tests.guarantees`, made to forget old turns and to count what happened."""

import itertools
import re
import threading
from collections import Counter, deque
from contextlib import contextmanager

import trio
from attrs import Factory, define

from tests.guarantees import checks, ledger

# How many ended turns are kept, so that work or a second outcome that comes late still shows.
_KEPT = 200

_MOST_FAULTS = 20


@define(eq=False)
class Crew:
    """Agents that ask one another, and the last cycle that a wait of theirs would have closed."""

    agents: list = Factory(list)
    cycle: list | None = None

    def agent(self, number):
        return self.agents[number % len(self.agents)]


@define(eq=False)
class Entry(ledger.Entry):
    crew: Crew | None = None
    planned: list = Factory(list)  # the calls of our own tools, which know theirs by its index
    pid_files: list = Factory(list)  # one for each command

    @property
    def secret(self):
        """Names the agent, since its history outlasts our memory of the turn."""
        return f"secret({self.actor})"


@define
class Ledger(ledger.Ledger):
    counts: Counter = Factory(Counter)
    open_turns: set = Factory(set)  # the ids of those that have started and not ended
    awaited: dict = Factory(dict)  # each entry that has no owner, and since when it is waited for
    held: dict = Factory(dict)  # the crew of each agent with no turn since a crash in that crew
    _ended: deque = Factory(deque)
    _serials: itertools.count = Factory(itertools.count)
    _lock: threading.Lock = Factory(threading.Lock)

    def serial(self):
        return next(self._serials)

    def open(self, steps, crew, actor=None, owner=None, prompt=None, budget=None):
        prompt = prompt or f"task {self.serial()}"
        entry = Entry(prompt, list(steps), actor, owner, actor is None, crew=crew)
        self.entries[prompt] = entry
        if owner is None:
            entry.purses = {ledger.Purse(budget)} if budget else set()
            self.awaited[entry] = trio.current_time()
        else:
            entry.purses = owner.purses
            owner.children.append(entry)
        return entry

    def close(self, entry):
        """Nobody waits for this turn any more."""
        del self.awaited[entry]
        self._ended.append(entry)
        self.forget(keep=_KEPT)

    def forget(self, keep=0):
        self.steers.clear()  # merely looking there adds the agent's name
        while len(self._ended) > keep:
            entry = self._ended.popleft()
            checks.nothing_runs(self, entry)
            if entry.handle is not None:
                checks.settled_for_good(self, entry, entry.outcome)
            for member in entry.family():
                del self.entries[member.prompt]

    def restart_waits(self):
        """Agents that restart together take no message until the last of them has unwound."""
        return {
            (name, mate.name)
            for name, crew in self.held.items()
            if name not in self.current
            for mate in crew.agents
            if mate.name != name
        }

    @contextmanager
    def running(self, entry):
        """Sync tools call this from their threads."""
        self.expect(not entry.ended, f"G2: work for {entry.prompt} starts after its end")
        with self._lock:
            entry.running += 1
        try:
            yield
        finally:
            with self._lock:
                entry.running -= 1

    def expect(self, holds, fault):
        """Say it at once, since a broken supervisor may never be left."""
        if not holds and len(self.faults) < _MOST_FAULTS:
            self.faults.append(fault)
            print(f"FAULT {fault[:5000]}", flush=True)

    def actors_quoted_in(self, thing):
        return set(re.findall(r"secret\(([\w#/]+)\)", repr(thing)))
