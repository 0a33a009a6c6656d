"""The workflows and agents of one worker, which act a plan out and write to the ledger."""

import asyncio
from contextlib import suppress
from random import Random

import anyio
from attrs import define, evolve

from retinue import ActionError, Agent, Budget, Flow, Hooks, ModelFailure, Workflow, tool
from retinue.actors.mailbox import CALLER
from retinue.testing import ScriptedModel, call
from tests.guarantees.workflows.ledger import Pass

_DEFER = Hooks(approve="defer")


class BadItem(Exception):
    pass


@define
class Place:
    """Where a part of a plan runs. `path` is the same in every pass and every retry."""

    flow: Flow
    path: str
    address: str
    run: str
    during: Pass

    def key(self, node):
        return f"{self.path}/{node.n}"


def _is_asyncio():
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


def _told(error):
    return f"{error.code} {error.error_type}" if isinstance(error, ActionError) else repr(error)


class Code:
    def __init__(self, play, s, process, version):
        self._play, self._ledger, self._unit = play, play.ledger, play.unit
        self._s, self._process, self._version = s, process, version
        self._passes = {}
        self._model = ScriptedModel(self._reply, record=False)

    def workflow(self, id=None):
        async def main(flow: Flow, given: tuple[int, str, str]) -> str:
            n, path, address = given
            job = CALLER.get().job
            if id is not None:
                address, self._passes[job] = id, Pass(self._process, self._version)
                if not (self._process.is_dead and id in self._ledger.running):
                    self._ledger.running[id] = job.id
            during = next(self._passes[each] for each in job.lineage() if each in self._passes)
            await self._do(Place(flow, path, address, job.id, during), self._play.nodes[n])
            return path

        return Workflow(main, name=f"flow-{id}" if id in ("a", "b") else None, hooks=_DEFER)

    # The kinds of action

    async def _do(self, at, node):
        await getattr(self, f"_{type(node).__name__.lower()}")(at, node)

    async def _act(self, at, node, work):
        self._ledger.entered.setdefault((at.run, at.key(node)), anyio.current_time())
        try:
            value = await work
        except (ActionError, TimeoutError, BadItem) as error:
            self._see(at, node, "failed", _told(error))
            raise
        self._see(at, node, "done", value)
        return value

    def _see(self, at, node, state, value=None):
        self._ledger.see(at.during, at.run, at.key(node), node, state, value, anyio.current_time())

    def _in_units(self, seconds):
        return seconds and seconds * self._unit

    async def _run(self, at, node):
        key, seen = at.key(node), len(at.during.sightings)

        async def effect(version: int) -> str:
            at.during.rely_on(seen)
            return await self._affect(key, node.seconds, node.fails)

        options = {"idempotent": node.is_idempotent, "retries": node.retries}
        timeout = self._in_units(node.timeout)
        await self._act(
            at, node, at.flow.run(str(node.n), effect, self._version, timeout=timeout, **options)
        )

    async def _affect(self, key, seconds, fails=0):
        await self._process.pass_if_alive()
        (calls := self._ledger.calls[key]).append("began")
        number = len(calls)
        if seconds:
            await anyio.sleep(seconds * self._unit)
        if number <= fails:
            calls[number - 1] = "raised"
            raise ConnectionError(f"{key} #{number}")
        calls[number - 1] = "returned"
        return f"{key} #{number}"

    async def _wait(self, at, node):
        self._ledger.wanted[at.run, at.key(node)] = at.address, node.signal
        timeout = self._in_units(node.timeout)
        await self._act(
            at, node, at.flow.wait(str(node.n), int, signal=node.signal, timeout=timeout)
        )
        self._ledger.wanted[at.run, at.key(node)] = at.address, None

    async def _sleep(self, at, node):
        await self._act(at, node, at.flow.sleep(str(node.n), node.seconds * self._unit))

    async def _askagent(self, at, node):
        key, target = at.key(node), self.agent()
        if node.is_hosted and not self._play.is_spawned:
            target = self._s.address("agent", key.replace("/", "-"))
        budget = node.requests and Budget(requests=node.requests)
        await self._ask(at, node, target, f"{key} {self._version}", budget=budget)

    async def _askflow(self, at, node):
        key, target = at.key(node), self.workflow()
        if node.at == "own" and not self._play.is_spawned:
            target = self._s.address("flow", key.replace("/", "-"))
        elif node.at not in (None, "own"):
            target = self._play.target(node.at, self._s)
        await self._ask(at, node, target, [node.body.n, key, at.address])

    async def _ask(self, at, node, target, input, **options):
        async def asking():
            result = await at.flow.ask(str(node.n), target, input, **options)
            if not result.ok:
                raise ActionError("It failed.", action=str(node.n), error_type="Err")
            return result.response, result.usage.requests

        await self._act(at, node, asking())

    async def _map(self, at, node):
        async def each(flow: Flow, item: tuple[int, int]) -> tuple[int, int]:
            await self._do(evolve(at, flow=flow, path=f"{at.key(node)}.{item[0]}"), node.body)
            if item[0] == node.bad_item:
                raise BadItem(item[0])
            return item

        items = [(index, self._version) for index in range(node.count)]
        await self._act(at, node, at.flow.map(str(node.n), each, items, concurrency=node.width))

    # Plain code around them

    async def _steps(self, at, node):
        parts = list(node.parts)
        if node.changes:
            random = Random(f"{node.n} {self._version}")
            parts = random.sample(parts, len(parts) - random.randrange(2))
        for part in parts:
            await self._do(at, part)

    async def _together(self, at, node):
        if _is_asyncio() and node.n % 2:
            await asyncio.gather(*(self._do(at, part) for part in node.parts))
        elif _is_asyncio():
            async with asyncio.TaskGroup() as group:
                for part in node.parts:
                    group.create_task(self._do(at, part))
        else:
            async with anyio.create_task_group() as group:
                for part in node.parts[1:]:
                    group.start_soon(self._do, at, part)
                await self._do(at, node.parts[0])

    async def _race(self, at, node):
        """The first to end wins, even by failing."""
        order = []

        async def enter(part, then=bool):
            with suppress(Exception):
                await self._do(at, part)
            order.append(part.n)
            then()

        if _is_asyncio() and node.n % 2:
            tasks = [asyncio.create_task(enter(part)) for part in node.parts]
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        elif _is_asyncio():  # A scope of anyio's would keep a `TaskGroup` within it spinning.

            def cancel_all():
                for task in tasks:
                    task.cancel()

            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(enter(part, cancel_all)) for part in node.parts]
        else:
            async with anyio.create_task_group() as group:
                for part in node.parts:
                    group.start_soon(enter, part, group.cancel_scope.cancel)
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._see(at, node, "chose", order[0])

    async def _try(self, at, node):
        try:
            await self._do(at, node.body)
            self._see(at, node, "chose", "to go on")
        except Exception:
            self._see(at, node, "chose", "to compensate")
            if node.handler is None:
                raise
            await self._do(at, node.handler)
        except BaseException:
            self._see(at, node, "cut")
            raise
        finally:
            if node.cleanup is not None:
                with anyio.CancelScope(shield=True):
                    await self._do(at, node.cleanup)

    async def _hurry(self, at, node):
        with anyio.move_on_after(node.seconds * self._unit) as scope:
            await self._do(at, node.body)
        self._see(at, node, "chose", scope.cancelled_caught)

    # Agents

    def agent(self, id=None):
        async def work(key: str) -> str:
            return await self._affect(key, 1)

        async def pay(key: str) -> str:
            return await self._affect(key, 0)

        return Agent(self._model, tools=[work, tool(pay, approval=True)], hooks=_DEFER)

    async def _reply(self, request):
        key = request.messages[0].text.split()[0]
        node = self._play.nodes[int(key.rpartition("/")[2])]
        self._ledger.requests[key] += 1
        taken = sum(bool(message.results) for message in request.messages)
        if taken < len(node.tools):
            return call(node.tools[taken], key=f"{key}:{taken}")
        if node.fails_once and key not in self._ledger.failed:
            self._ledger.failed.add(key)
            return ModelFailure("Not now.", "permission_error", 403)
        return f"{key} #{self._ledger.requests[key]}"
