"""The soak itself: one supervisor, rounds of work with a sample after each, and a busy shutdown."""

import faulthandler
import gc
from contextlib import suppress
from itertools import groupby

import trio

from retinue import (
    AbortError,
    ActorCrashed,
    ApprovalRequested,
    Compacted,
    NotRunningError,
    RequestRetried,
    Restart,
    Supervisor,
    ThinkingDelta,
    ToolFinished,
    TurnEnded,
    TurnStarted,
)
from tests.guarantees import checks
from tests.soak import customers, gauges, plans
from tests.soak.cast import Cast
from tests.soak.provider import RECEIPT, TOKENS, Provider
from tests.soak.users import User, follow

_STRATEGIES = ("one_for_one", "one_for_all", "rest_for_one")
_CREWS, _CREW_SIZE, _USERS, _CUSTOMERS = 12, 4, 48, 12

# A run in which one of these never happened has proved less than it claims.
EXPECTED = (
    *("turn: done", "turn: failed", "turn: aborted", "turn of a subagent", "turn of a peer"),
    *("outcome: answer", "outcome: model failure", "outcome: refusal failure"),
    *("outcome: AgentAbortError", "outcome: ToolFatalError", "outcome: PlannedCrash"),
    *("outcome: stopped by budget", "outcome: stopped by stop", "outcome: timeout"),
    *("cancel", "cancelled asker", "clear", "removal at work", "abort at shutdown", "crash"),
    *("deadlock", "ring", "steer", "reset", "compaction", "deferred approval", "retry"),
    *("hosted send: done", "hosted send: aborted"),
    *plans.RARE,
    *(f"call: {name}" for name in ("work_batch", "blocking", "reply", "hang", "die")),
)


class World:
    """`options` are those of the command."""

    def __init__(self, ledger, folder, options):
        self.ledger = ledger
        self.turns = 0
        self.samples = []
        self._options = options
        self._provider = Provider(ledger.counts)
        self.cast = Cast(ledger, self._provider, folder, self._follow)
        self.crews = [self.cast.crew(f"crew{n}", _CREW_SIZE) for n in range(_CREWS)]
        roles = [User] * _USERS + [customers.Customer] * _CUSTOMERS
        self._users = [
            role(self, plans.Dice(f"{options.seed} {n}")) for n, role in enumerate(roles)
        ]
        # No lease runs out on a busy machine, since the ledger knows nothing of resuming.
        self._store = f"sqlite:///{folder}/soak.db?lease=3600&patience=3600"

    async def run(self, on_sample):
        """Run until enough turns have started, or until the first broken guarantee."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self._watch, nursery.cancel_scope)
            before = gauges.holdings()
            async with self._provider.serving(), trio.open_nursery() as self._background:
                await self._supervise(on_sample)
            left = await self._left_over(before)
            nursery.cancel_scope.cancel()
            self._look_back(left)

    async def _supervise(self, on_sample):
        endless = Restart(max_restarts=10**6, within=0.1, backoff=0)
        async with Supervisor(
            restart=endless, on_event=self._on_event, drain_timeout=0, store=self._store
        ) as s:
            self.supervisor = s
            customers.host(s, self.cast, self.crews)
            for n, (crew, _) in enumerate(self.crews):
                escalating = Restart(max_restarts=1, within=0.2, backoff=0.001)
                group = s.group(f"crew{n}", strategy=_STRATEGIES[n % 3], restart=escalating)
                for agent in crew.agents:
                    group.spawn(agent)
            await self._rounds(on_sample)
            last = [
                self._users[0].post(crew, agent)
                for crew, _ in self.crews
                for agent in crew.agents * 2
            ]
            for entry in last:
                self._follow(entry)
            for _ in range(5):
                await trio.lowlevel.checkpoint()
        checks.supervisor_left(self.ledger)
        self.ledger.counts["abort at shutdown"] += sum(e.handle.state == "aborted" for e in last)

    async def _rounds(self, on_sample):
        options, began = self._options, trio.current_time()
        for n in range(1, options.rounds + 1):
            await self._round(options.turns * n // options.rounds, plans.RARE if n == 1 else {})
            self.samples.append(gauges.sample())
            on_sample(self)
            if n >= gauges.FEWEST_SAMPLES and trio.current_time() > began + 60 * options.minutes:
                return

    async def _round(self, until, rare):
        """It ends with nobody left to cancel anything, so a silent deadlock becomes a hang."""
        async with trio.open_nursery() as nursery:
            for kind, steps in rare.items():
                nursery.start_soon(self._users[0].bring_about, kind, steps)
            for user in self._users:
                nursery.start_soon(self._keep_busy, user, until)
        while self.ledger.awaited:
            await trio.sleep(0.01)
        self.ledger.forget()
        for crew, _ in self.crews:  # or their lengths would blur the sample
            for agent in crew.agents:
                checks.history(self.ledger, agent.name, agent.messages)
                with suppress(AbortError):  # by a restart that is still under way
                    await agent.reset()
        self.ledger.expect(not self.ledger.open_turns, "G1: a turn started and never ended")

    async def _keep_busy(self, user, until):
        while self.turns < until:
            await user.act()

    def _follow(self, entry):
        self._background.start_soon(follow, self.ledger, entry)

    async def _approve(self, request):
        with suppress(NotRunningError):  # it was asked as the supervisor shut down
            await self.supervisor.decide(request.id, True)

    async def _watch(self, scope, task_status):
        task_status.started()
        ledger = self.ledger
        while not ledger.faults:
            # The last resort, for a hang that no cancel can end or that the ledger does not see.
            if ledger.awaited:
                faulthandler.dump_traceback_later(2 * self._options.patience, exit=True)
            await trio.sleep(0.2)
            for entry, since in ledger.awaited.items():
                if trio.current_time() - since > self._options.patience:
                    waits = f"with these waits: {ledger.waits}"
                    ledger.expect(
                        False, f"G1 or G6: {entry.prompt} of {entry.actor} hangs, {waits}"
                    )
                    break
        scope.cancel()

    def _on_event(self, event):
        ledger, counts = self.ledger, self.ledger.counts
        match event:
            case TurnStarted():
                self.turns += 1
                ledger.open_turns.add(event.turn_id)
                ledger.held.pop(event.path[-1], None)
            case TurnEnded():
                self._turn_ended(event)
            case ToolFinished(result=result) if not result.name.startswith("crew"):
                counts[f"call: {result.name}"] += 1
            case ThinkingDelta(text=text) if text.startswith(RECEIPT):
                ledger.entries[text.removeprefix(RECEIPT)].add_tokens(TOKENS)
            case ActorCrashed(path=(*_, actor)):
                counts["crash of an MCP server" if actor.startswith("mcp") else "crash"] += 1
                for crew, _ in self.crews:
                    if actor in (names := [agent.name for agent in crew.agents]):
                        ledger.held |= dict.fromkeys(names, crew)
            case ApprovalRequested(request=request):
                counts["deferred approval"] += 1
                self._background.start_soon(self._approve, request)
            case Compacted():
                counts["compaction"] += 1
            case RequestRetried():
                counts["retry"] += 1

    def _turn_ended(self, event):
        ledger, actor = self.ledger, event.path[-1]
        ledger.expect(event.turn_id in ledger.open_turns, f"G1: a turn of {actor} ended twice")
        ledger.open_turns.discard(event.turn_id)
        ledger.counts[f"turn: {event.status}"] += 1
        if len(event.path) > 1:
            ledger.counts["turn of a subagent" if "#" in actor else "turn of a peer"] += 1
        if entry := ledger.current.pop(actor, None):
            checks.turn_ended(ledger, entry, event.usage)
            self.cast.commands_ended(entry)

    async def _left_over(self, before):
        """trio keeps an idle thread for a moment, in case there is more work for it."""
        gc.collect()  # a socket that only this closes gives a warning, which is a fault too
        with trio.move_on_after(3):
            while any(name.startswith("thread") for name in gauges.holdings() - before):
                await trio.sleep(0.05)
        return gauges.holdings() - before

    def _look_back(self, left):
        ledger = self.ledger
        ledger.forget()
        ledger.expect(not ledger.open_turns, "G1: a turn outlived the supervisor")
        for kind, names in groupby(sorted(left), lambda name: name.split()[0]):
            ledger.expect(False, f"Left over: {kind}, in {list(names)}")
        for name, grown in gauges.growth(self.samples).items():
            ledger.expect(grown <= gauges.ALLOWED[name], f"Not flat: {name} grew by {grown}")
        for kind in EXPECTED:
            ledger.expect(ledger.counts[kind], f"Never happened: {kind}")
