"""What users do to a team, and what they check of the outcomes that they get."""

from contextlib import suppress

import trio

from retinue import (
    AbortError,
    Err,
    Hooks,
    Limits,
    NotRunningError,
    Ok,
    Restart,
    RetinueError,
)
from tests.guarantees import checks
from tests.guarantees.ledger import SETTLED
from tests.guarantees.models import PlannedCrash
from tests.soak.ledger import Crew

_LONGEST_HISTORY = 24

# Of the scheduler. Nothing in a ring waits for a clock, so it closes in a few dozen.
_RING_STEPS = 200


async def follow(ledger, entry):
    """Wait for a handle, twice over, and check what it gives."""
    outcome = await _outcome_of(entry.handle.result())
    checks.watch_handle(ledger, entry)
    checks.outcome_seen(ledger, entry, outcome)
    checks.settled_for_good(ledger, entry, await _outcome_of(entry.handle.result()))
    ledger.counts[f"outcome: {_kind_of(outcome)}"] += 1
    ledger.close(entry)


async def _outcome_of(wait):
    try:
        return await wait
    except (RetinueError, PlannedCrash) as error:
        return error


def _messages_of(outcome):
    """What its turn added. A crash does not say."""
    return getattr(outcome.turn if isinstance(outcome, Ok | Err) else outcome, "messages", None)


def _kind_of(outcome):
    match outcome:
        case Ok(stopped=why):
            return f"stopped by {why}" if why else "answer"
        case Err(error=failure):
            return f"{failure.kind} failure"
        case AbortError(reason=str(reason)) if "timeout" in reason:
            return "timeout"
    return type(outcome).__name__


class User:
    """Does one thing after another. Many do so at once, to the same agents."""

    def __init__(self, world, dice):
        self._world = world
        self._ledger = world.ledger
        self._dice = dice

    async def act(self):
        crew, registry = self._dice.choice(self._world.crews)
        agent = self._dice.choice(crew.agents)
        match self._dice.pick({"send": 52, "ask": 25, "burst": 3, "visit": 18, "ring": 2}):
            case "send":
                await self._send(crew, agent)
            case "ask":
                await self._ask(crew, agent, agent.name)
            case "burst":
                await self._send(crew, agent, times=4)
            case "visit":
                await self._visit(crew, registry)
            case "ring":
                await self._ring()
        await self._tidy(agent)

    async def bring_about(self, kind, steps):
        """With an agent that nobody disturbs. On a busy machine a timeout can still come first."""
        world = self._world
        agent = self._spawn(world.supervisor, registry=world.cast.registry, hooks=Hooks("defer"))
        for _ in range(5):
            await follow(self._ledger, self.post(Crew([agent]), agent, steps))
            if self._ledger.counts[kind]:
                break
        await world.supervisor.remove(agent)

    def post(self, crew, agent, steps=None, name=None):
        """Send a turn of these `steps`, or else a random one that may have a budget."""
        budget = self._dice.budget() if steps is None else None
        steps = self._dice.turn() if steps is None else steps
        entry = self._ledger.open(steps, crew, name or agent.name, budget=budget)
        entry.handle = agent.send(entry.prompt, budget=budget)
        return entry

    def _spawn(self, group, restart=None, **options):
        name, tracked = f"visitor_{self._ledger.serial()}", self._dice.random() < 0.5
        return group.spawn(
            self._world.cast.agent(name, tracked=tracked, **options), restart=restart
        )

    async def _dawdle(self):
        """Steps of the scheduler, so that trouble falls at any point of a turn on any machine."""
        for _ in range(self._dice.randrange(self._dice.choice((4, 12, 30)))):
            await trio.lowlevel.checkpoint()

    async def _send(self, crew, agent, times=1):
        entries = [self.post(crew, agent) for _ in range(times)]
        troubles = {None: 70 / times**2, "cancel": 14, "clear": 4, "steer": 9, "stop": 3}
        if trouble := self._dice.pick(troubles):
            await self._dawdle()
        match trouble:
            case "cancel":
                self._cancel(self._dice.choice(entries))
            case "clear":
                self._doom(agent)
                self._ledger.counts["clear"] += agent.clear() > 0
            case "steer":
                await self._steer(crew, agent)
            case "stop":
                agent.stop()
        for entry in entries:
            await follow(self._ledger, entry)

    def _cancel(self, entry):
        entry.must_abort |= entry.handle.state not in SETTLED
        self._ledger.counts["cancel"] += entry.handle.cancel()

    def _doom(self, agent):
        for entry in self._ledger.awaited:
            if entry.actor == agent.name and entry.handle and entry.handle.state not in SETTLED:
                entry.must_abort = True

    async def _steer(self, crew, agent):
        text = f"steer {self._ledger.serial()}"
        try:
            handle = agent.steer(text, interrupt=self._dice.random() < 0.5)
        except NotRunningError:  # a visitor that has crashed
            return
        if handle.state == "queued":  # no turn was running, so it is a turn of its own
            entry = self._ledger.open((), crew, agent.name, prompt=text)
            entry.handle = handle
            await follow(self._ledger, entry)
            return
        self._ledger.counts["steer"] += 1
        if (messages := _messages_of(await _outcome_of(handle.result()))) is not None:
            times = sum(message.text == text for message in messages)
            self._ledger.expect(times == 1, f"Steering: a turn has {text} {times} times")

    async def _ask(self, crew, agent, name):
        ledger, budget = self._ledger, self._dice.budget()
        entry = ledger.open(self._dice.turn(), crew, name, budget=budget)
        async with trio.open_nursery() as nursery:
            if self._dice.random() < 0.2:
                nursery.start_soon(self._give_up, nursery.cancel_scope)
            outcome = await _outcome_of(agent.ask(entry.prompt, budget=budget))
            checks.outcome_seen(ledger, entry, outcome)
            ledger.counts[f"outcome: {_kind_of(outcome)}"] += 1
        ledger.counts["cancelled asker"] += entry.outcome is None
        checks.nothing_runs(ledger, entry)
        ledger.close(entry)

    async def _give_up(self, scope):
        await self._dawdle()
        scope.cancel()

    async def _visit(self, crew, registry):
        """A short-lived agent, which one crash ends and which may be removed at work."""
        supervisor, dice = self._world.supervisor, self._dice
        limits = Limits(timeout=dice.pick({None: 7, 0.01: 1}))
        agent = self._spawn(supervisor, Restart(0, then="stop"), registry=registry, limits=limits)
        if dice.random() < 0.85:
            await self._send(crew, agent, times=dice.choice((1, 1, 2)))
            await supervisor.remove(agent)
        else:
            entry = self.post(crew, agent)
            await self._dawdle()
            self._ledger.counts["removal at work"] += entry.handle.state not in SETTLED
            await supervisor.remove(agent)
            await follow(self._ledger, entry)
        self._ledger.expect(agent.name not in self._ledger.alive, f"G2: {agent} was not removed")
        checks.history(self._ledger, agent.name, agent.messages)

    async def _ring(self):
        """A cycle of agents that nobody else knows, so that no chance cancel can break it."""
        world, size = self._world, self._dice.randint(1, 4)
        group = world.supervisor.group(f"ring_{self._ledger.serial()}")
        crew = Crew([self._spawn(group, registry=world.cast.registry) for _ in range(size)])
        entry = self.post(crew, crew.agents[0], self._dice.ring(size))
        for _ in range(_RING_STEPS):
            if crew.cycle is None:
                await trio.lowlevel.checkpoint()
        names = [agent.name for agent in crew.agents]
        self._ledger.expect(
            sorted(crew.cycle or ()) == sorted(names), f"G6: {names} was reported as {crew.cycle}"
        )
        self._ledger.counts["ring"] += 1
        await follow(self._ledger, entry)
        await world.supervisor.remove(group)

    async def _tidy(self, agent):
        if len(agent.messages) > _LONGEST_HISTORY:
            checks.history(self._ledger, agent.name, agent.messages)
            with suppress(AbortError):  # by somebody's clear
                if not await agent.compact():
                    await agent.reset()
                    self._ledger.counts["reset"] += 1
