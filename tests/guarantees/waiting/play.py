"""Acts a program out, and writes down what its models, tools and people really did."""

from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import count

import anyio
from attrs import define

from retinue import (
    Agent,
    Allow,
    ApprovalRequested,
    Deny,
    Hooks,
    Later,
    Limits,
    ModelFailure,
    RetinueError,
    ToolContext,
    ToolFatalError,
    ToolFinished,
    ToolRegistry,
    handoff,
    parallelize,
    peer,
    subagent,
    tool,
)
from retinue.testing import ScriptedModel, call
from tests.guarantees.waiting import plans as p
from tests.guarantees.waiting.site import Site

_LAST_PLANNED_ANSWER = 12  # A call that has waited this long gets an answer that was not planned.
_PATIENCE = 900


@define
class Attempt:
    """One call of `resolve` or `decide`. `began` and `ended` give its place among the others."""

    kind: str
    value: object
    began: int
    ended: int | None = None
    won: bool | None = None


class Play:
    """`url` is a store, `None` for hosted agents in memory, or "spawned"."""

    def __init__(self, program, url, unit=1):
        self.program, self.unit = program, unit
        self.is_spawned = url == "spawned"
        self.plans = {getattr(each, "number", 0): each for each in program.everything()}
        self.site = Site(
            None if self.is_spawned else url, program.seed, unit, self._host, self._on_event
        )
        self.handles = defaultdict(list)  # By a turn's number: its send, and then any retry.
        self.requests = Counter()
        self.runs = defaultdict(list)  # By a call's number: how each run of its tool ended.
        self.attempts = defaultdict(list)
        self.began_at, self.ended_at = {}, {}  # By number: when a timer was set, and when it ended.
        self.cancelled = []
        self.agents = {}
        self._ids, self._asked = {}, defaultdict(anyio.Event)
        self._failed = set()
        self._ticks = count()

    async def run(self, audit):
        async with self.site.opened() as self.s:
            if not self.is_spawned:
                self.agents = {id: self.s.address("desk", id) for id in p.AGENTS}
            with anyio.fail_after(_PATIENCE * self.unit):
                async with anyio.create_task_group() as people:
                    people.start_soon(self._answer_the_rest)
                    for plan in self.plans.values():
                        for when, kind in getattr(plan, "answers", ()):
                            people.start_soon(self._answer_when, plan.number, when, kind)
                    async with anyio.create_task_group() as users:
                        for send in self.program.sends:
                            users.start_soon(self._send, send)
                        for trouble in self.program.troubles:
                            users.start_soon(self._make, trouble)
                    people.cancel_scope.cancel()
                await audit(self)

    # What users and people do

    async def _send(self, send):
        turn, options = send.turn, {}
        if send.delay and not self.is_spawned:
            options["delay"] = send.delay * self.unit
            self.began_at[turn.number] = anyio.current_time()
        self.handles[turn.number].append(
            sent := self.agents[turn.agent].send(turn.prompt, **options)
        )
        with suppress(RetinueError):
            if not (await sent.result()).ok and not self.is_spawned:
                self.handles[turn.number].append(again := await self.s.retry(sent.id))
                await again.result()

    async def _make(self, trouble):
        await self.site.until(trouble.when)
        turn = self.program.sends[trouble.target % len(self.program.sends)].turn
        agent, done = self.agents[turn.agent], None
        match trouble.what:
            case "cancel":
                for handle in self.handles[turn.number]:
                    handle.cancel()
            case "clear" | "stop":
                done = getattr(agent, trouble.what)()
            case "steer" | "interrupt":
                done = agent.steer(f"steer {next(self._ticks)}", interrupt=trouble.what != "steer")
            case fault:
                await self.site.suffer(fault, trouble.target)
        if done is not None and not self.is_spawned:
            done = await done
        if trouble.what in ("steer", "interrupt"):
            with suppress(RetinueError):
                await done.result()

    async def _answer_when(self, number, when, kind):
        await self._asked[number].wait()
        await self.site.until(when)
        await self._answer(number, self._ids[number], kind)

    async def _answer_the_rest(self):
        """A turn that has lost its last wake-up has no call left here, and so never ends."""
        while True:
            await anyio.sleep(_LAST_PLANNED_ANSWER * self.unit)
            for each in await self.s.waiting():
                if each.deadline is None:
                    await self._answer(each.arguments["number"], each.call_id, "value")
            for each in await self.s.approvals():
                if each.deadline is None:
                    await self._answer(each.arguments["number"], each.id, "allow")

    async def _answer(self, number, id, kind):
        tick = next(self._ticks)
        self.attempts[number].append(attempt := Attempt(kind, f"answer {tick}", tick))
        if kind in ("allow", "edit", "deny"):
            edit = Allow({"number": number, "to": attempt.value})
            decision = {"allow": True, "edit": edit, "deny": Deny("No.")}[kind]
            giving = partial(self.s.decide, id, decision, by=attempt.value)
        elif kind == "error":
            giving = partial(self.s.resolve, id, error=attempt.value)
        else:
            giving = partial(self.s.resolve, id, attempt.value if kind == "value" else [tick])
        with anyio.CancelScope(shield=True):
            try:
                attempt.won = await giving()
            except RetinueError as error:
                assert (kind, error.code) == ("misshapen", "INVALID_RESULT")
        attempt.ended = next(self._ticks)

    def _on_event(self, event):
        if isinstance(event, ApprovalRequested):
            self._ask(event.request.arguments["number"], event.request.id)
        elif isinstance(event, ToolFinished):
            self.ended_at.setdefault(event.result.call_id, anyio.current_time())

    def _ask(self, number, id):
        self._ids[number] = id
        self._asked[number].set()

    # The agents

    def _host(self, s, process):
        registry = ToolRegistry()
        model = ScriptedModel(partial(self._reply, process), record=False)

        def agent(name, is_timed=False):
            limits = Limits(timeout=p.TIMEOUT * self.unit if is_timed else None)
            hooks = Hooks(approve="defer")
            return Agent(model, name=name, registry=registry, limits=limits, hooks=hooks)

        async def factory(id):
            await anyio.sleep(self.program.factory_seconds * self.unit)
            return agent(id, id in self.program.timed_agents)

        for each in self._tools(process):
            registry.add(each)
        registry.add(handoff(Agent(model, name="sales", registry=registry), description="Hand."))
        for name in ("helper", "hasty"):
            make = partial(agent, name, name == "hasty")
            registry.add(subagent(make, name=name, description="Help."))
        for id in p.AGENTS:
            if self.is_spawned:
                self.agents[id] = s.spawn(agent(id, id in self.program.timed_agents))
            target = self.agents[id] if self.is_spawned else s.address("desk", id)
            registry.add(peer(target, name=id, description="Ask."))
        if not self.is_spawned:
            s.host("desk", factory, max_running=self.program.max_running)

    async def _reply(self, process, request):
        """The plan's next step. A turn that has been steered answers."""
        messages = request.messages
        users = [n for n, message in enumerate(messages) if message.role == "user"]
        if messages[users[-1]].text.startswith("steer"):
            self.requests["steered"] += 1
            return "As you wish."
        turn = self.plans[int(messages[users[-1]].text.split()[1])]
        self.requests[turn.number] += 1
        self.ended_at.setdefault(turn.number, anyio.current_time())
        taken = sum(message.role == "assistant" for message in messages[users[-1] :])
        if taken < len(turn.steps):
            return [self._call(plan) for plan in turn.steps[taken]]
        if turn.fails_once and turn.number not in self._failed:
            self._failed.add(turn.number)
            return ModelFailure("Not now.", "permission_error", 403)
        return "Done."

    def _call(self, plan):
        match plan:
            case p.Turn():
                return call(
                    plan.agent or ("hasty" if plan.is_timed else "helper"), task=plan.prompt
                )
            case p.Transfer():
                return call("transfer_to_sales")
            case p.Batch(items):
                items = [{"number": item.number} for item in items]
                return call(f"{type(plan.items[0]).__name__.lower()}_batch", items=items)
            case p.Sign(is_idempotent=True):
                return call("sign_again", number=plan.number)
            case p.Pay(is_timed=True):
                return call("pay_soon", number=plan.number)
        return call(type(plan).__name__.lower(), number=plan.number)

    def _tools(self, process):
        async def take(number, seconds):
            await process.pass_if_alive()
            (runs := self.runs[number]).append("began")
            run = len(runs) - 1
            try:
                if seconds:
                    await anyio.sleep(seconds * self.unit)
            except anyio.get_cancelled_exc_class():
                self.cancelled.append(number)
                raise
            await process.pass_if_alive()
            runs[run] = "returned"

        async def sign(ctx: ToolContext, number: int) -> Later:
            await process.pass_if_alive()
            self._ask(number, ctx.call_id)
            await take(number, (plan := self.plans[number]).seconds)
            self.began_at.setdefault(number, anyio.current_time())
            return Later(timeout=p.TIMEOUT * self.unit if plan.is_timed else None, output=str)

        def needs_approval(number):
            self.began_at.setdefault(number, anyio.current_time())
            return True

        async def pay(number: int, to: str = "the payee") -> str:
            await process.pass_if_alive()
            self.runs[number].append(to)
            return "paid"

        async def work(number: int) -> str:
            await take(number, self.plans[number].seconds)
            if self.plans[number].is_fatal:
                raise ToolFatalError
            return "worked"

        guarded = tool(approval=needs_approval)(pay)
        timeout = p.TIMEOUT * self.unit
        return [
            *(sign, work, guarded),
            tool(name="sign_again", idempotent=True)(sign),
            tool(name="pay_soon", approval=needs_approval, approval_timeout=timeout)(pay),
            *(parallelize(each, max_concurrency=2) for each in (sign, guarded)),
        ]
