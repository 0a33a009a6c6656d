"""Runs a program: does what its users do, and calls each check at its moment."""

import logging
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from unittest.mock import patch

from retinue import (
    ApprovalRequested,
    Deny,
    HandedOff,
    NotRunningError,
    RestartLimitError,
    RetinueError,
    Supervisor,
    TurnEnded,
    TurnStarted,
)
from tests.guarantees import checks
from tests.guarantees import program as p
from tests.guarantees.cast import Cast
from tests.guarantees.ledger import SETTLED, Ledger
from tests.guarantees.models import PlannedCrash


def run(program, host):
    """Run a program, assert that it kept every guarantee, and return its world."""
    world = World(program, host(program.seed))
    with _captured_log() as records:
        hang = world.host.run(world.main, world.watch, world.after_step)
    ledger = world.ledger
    ledger.expect(not hang, f"G1 or G6: {hang} The waits are {ledger.waits}")
    for record in records:
        text = logging.Formatter().format(record)
        checks.safe_to_log(ledger, text)
        planned = record.exc_info and record.exc_info[0] is PlannedCrash
        ledger.expect(planned, f"Nothing should have logged this: {text}")
    assert not ledger.faults, f"{ledger.faults[0]}\nin {program}"
    return world


class _LeftByException(Exception):
    pass


class World:
    def __init__(self, program, host):
        self.program = program
        self.host = host
        self.ledger = Ledger(host)
        self.cast = Cast(program, self.ledger)
        self.sent = []  # the entries of the users' own sends and asks
        self.steps = 0  # of the scheduler, while the supervisor is open
        self._askers = []
        self._steers = 0
        self._open = False
        self._raising = False

    async def main(self):
        self._around, self._script = self.host.scope(), self.host.scope()
        async with self.host.tasks() as self._users:
            with suppress(_LeftByException, RestartLimitError):
                await self._around.run(self._supervise)
            self._open = False
            checks.supervisor_left(self.ledger)
        await self.host.sleep(3600)  # time for anything that leaked to show itself
        await self._look_back()
        await self._send_again()

    def watch(self):
        for entry in self.ledger.entries.values():
            if entry.handle is not None:
                checks.watch_handle(self.ledger, entry)

    def after_step(self):
        if self._open:
            self.steps += 1
            if self.program.interruption and self.program.interruption[0] == self.steps:
                self._do(self.program.interruption[1])

    async def _supervise(self):
        program = self.program
        async with Supervisor(
            strategy=program.strategy,
            restart=program.restart,
            drain_timeout=program.drain_timeout,
            budget=program.budget,
            on_event=self._on_event,
        ) as self._supervisor:
            group = self._supervisor.group(
                "group", strategy=program.group_strategy, budget=program.group_budget
            )
            for agent, member in zip(self.cast.team, program.team, strict=True):
                (group if member.grouped else self._supervisor).spawn(agent)
            await self._script.run(self._act)
            if self._raising:
                raise _LeftByException

    async def _act(self):
        self._open = True
        for action in self.program.actions:
            if isinstance(action, p.Pause):
                await self.host.sleep(action.seconds)
            else:
                self._do(action)

    def _do(self, action):
        """Never waits, so that an action can also fall between two steps of the scheduler."""
        match action:
            case p.Send():
                self._send(action)
            case p.Steer(number, interrupt):
                self._steer(self.cast.agent(number), interrupt)
            case p.Ask():
                self._askers.append((self.host.scope(), *self._open_turn(action)))
                self._users.start_soon(self._ask, action, *self._askers[-1])
            case p.CancelHandle(number) if entries := self._unsettled():
                entry = entries[number % len(entries)]
                self._expect_abort(entry)
                entry.handle.cancel()
            case p.CancelAsker(number) if self._askers:
                scope, _, entry = self._askers[number % len(self._askers)]
                entry.cancel(self.host.now())
                scope.cancel()
            case p.Clear(number):
                agent = self.cast.agent(number)
                for entry in self._unsettled():
                    if entry.actor == agent.name:
                        self._expect_abort(entry)
                agent.clear()
            case p.Stop(number):
                self.cast.agent(number).stop()
            case p.Remove(number):
                self._users.start_soon(self._supervisor.remove, self.cast.agent(number))
            case p.Leave(how):
                self._raising = how == "exception"
                (self._around if how == "cancel" else self._script).cancel()

    def _expect_abort(self, entry):
        entry.must_abort = True
        entry.cancel(self.host.now())

    def _unsettled(self):
        entries = self.ledger.entries.values()
        return [e for e in entries if e.handle is not None and e.handle.state not in SETTLED]

    def _open_turn(self, action):
        agent = self.cast.agent(action.agent)
        self.sent.append(self.cast.open(action.steps, agent, budget=action.budget))
        return agent, self.sent[-1]

    def _send(self, action):
        agent, entry = self._open_turn(action)
        with suppress(NotRunningError):
            self._follow(entry, agent.send(entry.prompt, budget=action.budget))

    def _follow(self, entry, handle):
        entry.handle = handle
        self._users.start_soon(self._await, entry, handle.result)

    def _steer(self, agent, interrupt):
        self._steers += 1
        text = f"steer {self._steers}"
        with suppress(NotRunningError):
            handle = agent.steer(text, interrupt=interrupt)
            if handle.id == self.ledger.turn_ids.get(agent.name):
                self.ledger.steers[agent.name][text] = handle.id
                self.ledger.steered_in[text] = self.host.guest_rounds
            else:
                self._follow(self.cast.open((), agent, prompt=text), handle)

    async def _decide(self, request):
        """The person behind deferred approvals."""
        number = request.arguments["number"]
        entry, plan = self.cast.planned[number]
        checks.right_approver(self.ledger, entry, "defer")
        await self.host.sleep(plan.wait.seconds)
        if plan.verdict != "careless":
            decision = plan.verdict == "allow" or Deny("No.")
            if await self._supervisor.decide(request.id, decision) and decision:
                self.ledger.approved.add(number)

    async def _ask(self, action, scope, agent, entry):
        await scope.run(
            lambda: self._await(entry, lambda: agent.ask(entry.prompt, budget=action.budget))
        )
        checks.nothing_runs(self.ledger, entry)

    async def _await(self, entry, wait):
        checks.outcome_seen(self.ledger, entry, await _outcome_of(wait))

    def _on_event(self, event):
        match event:
            case TurnStarted(path=(*_, actor)):
                self.ledger.turn_ids[actor] = event.turn_id
            case TurnEnded(path=(*_, actor)) if entry := self.ledger.current.pop(actor, None):
                # The only view of a subagent's end, and of a turn whose asker was cancelled.
                checks.turn_ended(self.ledger, entry, event.usage)
            case HandedOff(path=(*_, actor)):
                checks.spend(self.ledger, self.ledger.current[actor], "tool_calls")
            case ApprovalRequested(request=request):
                self._users.start_soon(self._decide, request)

    async def _look_back(self):
        histories = {a.name: self.ledger.whole(a.name, a.messages) for a in self.cast.team}
        for name, messages in histories.items():
            checks.history(self.ledger, name, messages)
            checks.steers_delivered(self.ledger, name, messages)
        for entry in self.ledger.entries.values():
            if not entry.is_subagent:
                checks.calls_are_kept(self.ledger, entry, histories[entry.actor])
                checks.input_is_kept(self.ledger, entry, histories[entry.actor])
            if entry.handle is not None:
                if entry.outcome is None:
                    await self._await(entry, entry.handle.result)
                checks.settled_for_good(self.ledger, entry, await _outcome_of(entry.handle.result))

    async def _send_again(self):
        self.ledger.hurry = True
        async with Supervisor() as supervisor:
            for agent in self.cast.team:
                result = await supervisor.spawn(agent).ask(self.ledger.open((), agent.name).prompt)
                self.ledger.expect(result.ok, f"G3: the next send to {agent.name} gave {result}")


async def _outcome_of(wait):
    try:
        return await wait()
    except (RetinueError, PlannedCrash) as error:
        return error


@contextmanager
def _captured_log():
    handler, logger = BufferingHandler(capacity=10**6), logging.getLogger("retinue")
    level = logger.level
    logger.setLevel(logging.DEBUG)
    try:
        with patch.multiple(logger, handlers=[handler], propagate=False):
            yield handler.buffer
    finally:
        logger.setLevel(level)
