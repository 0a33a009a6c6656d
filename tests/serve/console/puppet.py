"""An agent that does what its message says: `TOOL ARGUMENT`, or else it answers with an echo."""

from collections import defaultdict

import trio

from retinue import (
    Agent,
    Hooks,
    Later,
    ModelFailure,
    ToolFatalError,
    ask_user,
    parallelize,
    subagent,
    tool,
)
from retinue.models import Price
from retinue.testing import ScriptedModel, call


class Puppet(ScriptedModel):
    """It stops at a named gate until the test opens it, in the tool `wait` or before a word."""

    def __init__(self):
        super().__init__(self._reply, price=Price(1000, 2000))  # two cents a request
        self.gates = defaultdict(trio.Event)
        self.paid = []

    def open(self, gate):
        self.gates[gate].set()

    async def respond(self, request, stream):
        verb, *words = request.messages[-1].text.split(" ")
        if verb == "stammer":
            for word in words:
                await self.gates[word].wait()
                stream.text(f"{word} ")
        return await super().respond(request, stream)

    def _reply(self, request):
        last = request.messages[-1]
        verb, _, rest = last.text.partition(" ")
        if last.results:
            return f"Got: {last.results[0].content}"
        if verb == "overload":
            return ModelFailure("Overloaded.", "overloaded_error", 529)
        if verb == "pay_batch":
            return call(verb, items=rest.split())
        if verb == "crowd":
            return [call("helper", task=f"number {n}") for n in range(int(rest))]
        if verb == "ask":
            return call("ask_user", question=rest, choices=["<b>red</b>", "green"])
        if verb in ("wait", "pay", "explode", "helper", "sign"):
            return call(verb, task=rest)
        return f"Echo: {last.text}"

    def agent(self, id):
        async def wait(task: str) -> str:
            await self.gates[task].wait()
            return f"passed {task}"

        @tool(approval=True)
        async def pay(task: str) -> str:
            self.paid.append(task)
            return f"paid {task}"

        async def explode(task: str) -> str:
            raise ToolFatalError("The ledger is gone.") from ConnectionError(task)

        async def sign(task: str) -> Later:
            return Later({"envelope": task}, output={"type": "object", "required": ["id"]})

        helper = Agent(self, name="helper", tools=[wait, pay, explode])
        tools = [wait, pay, parallelize(pay), subagent(helper, description="Help.")]
        return Agent(self, tools=[*tools, sign, ask_user()], hooks=Hooks(approve="defer"))
