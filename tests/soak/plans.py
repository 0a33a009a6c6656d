"""What a turn will do, drawn at random. Most of the words are those of `guarantees.program`."""

from random import Random

from attrs import frozen

from retinue import Budget
from tests.guarantees import program as p

PROVIDER_FAULTS = ("429", "500", "hang-up", "cut", "garbage", "stall")


@frozen
class Remote:
    """A step over HTTP. Each attempt meets the next of `faults`, and after those gets `reply`."""

    reply: tuple | str
    faults: tuple[str, ...] = ()


@frozen
class Blocking:
    """A call of a sync tool."""

    seconds: float


@frozen
class Command:
    """A call of `run_command`. One that is `endless` runs into its timeout."""

    endless: bool = False


@frozen
class Errand:
    """A call of a subagent that uses one tool of an MCP server: the shared one, or its `own`."""

    tool: str
    own: bool = False


@frozen
class ServerCall:
    tool: str


# What a short run would not meet by chance, and a turn that brings it about.
RARE = {
    **{f"provider: {fault}": [Remote("answer", (fault,))] for fault in PROVIDER_FAULTS},
    "HTTP request: answered": [Remote("answer")],
    "command": [p.Step((Command(), Command(endless=True)))],
    "call: loner": [p.Step((Errand("reply", own=True),))],
    "crash of an MCP server": [p.Step((Errand(tool),)) for tool in ("hang", "die", "reply")],
}

_TOOL_STEPS = ({0: 9, 1: 1}, {0: 5, 1: 1}, {0: 9, 1: 9, 2: 2})  # by the depth that is left
_TIMES = {p.Time(): 27, p.Time(0.002): 2, p.Time(0.02): 1, p.Time(0.002, unwind=0.005): 1}
_BUDGETS = {None: 45, Budget(requests=1): 1, Budget(requests=3): 2, Budget(tool_calls=2): 2}
_LAST_REPLIES = {"answer": 93, "failure": 2, "overflow": 1, "refusal": 2, "crash": 2}
_ENDINGS = {"result": 88, "error": 8, "fatal": 3, "grouped fatal": 1}


class Dice(Random):
    def pick(self, weights):
        return self.choices(tuple(weights), weights.values())[0]

    def budget(self):
        return self.pick(_BUDGETS)

    def turn(self, depth=2):
        """The steps of a turn that delegates at most `depth` levels down."""
        steps = []
        for _ in range(self.pick(_TOOL_STEPS[depth])):
            calls = tuple(self._call(depth) for _ in range(self.pick({1: 5, 2: 3, 6: 2})))
            steps.append(self._step(calls))
        return [*steps, self._step(self.pick(_LAST_REPLIES))]

    def ring(self, size):
        """The steps with which agent 0 waits for 1, and so on, and the last for 0."""
        steps = ()
        for agent in (0, *range(size - 1, 0, -1)):
            steps = (p.Step((p.Consult(agent, steps, owned=self.random() < 0.7),)),)
        return steps

    def _step(self, reply):
        if self.random() < 0.01 and (reply == "answer" or isinstance(reply, tuple)):
            faults = self.choices(PROVIDER_FAULTS, k=self.pick({0: 6, 1: 3, 2: 1}))
            return Remote(reply, tuple(faults))
        return p.Step(reply, self.pick(_TIMES))

    def _work(self):
        return p.Work(self.pick(_TIMES), self.pick(_ENDINGS))

    def _call(self, depth):
        kinds = {"work": 18, "batch": 1, "blocking": 2, "command": 0.2, "errand": 0.3}
        if depth:
            kinds |= {"subagent": 65, "peer": 6, "consult": 6}
        match self.pick(kinds):
            case "work":
                return self._work()
            case "batch":
                return p.Batch(tuple(self._work() for _ in range(3)))
            case "blocking":
                return Blocking(self.choice((0, 0.002, 0.05)))
            case "command":
                return Command(endless=self.random() < 0.3)
            case "errand":
                return Errand(self.pick({"reply": 88, "hang": 10, "die": 2}), self.random() < 0.03)
            case "subagent":
                return p.Delegate(self.turn(depth - 1))
            case "peer":
                return p.Peer(self.randrange(12), self.turn(depth - 1))
            case "consult":
                return p.Consult(self.randrange(12), self.turn(depth - 1), self.random() < 0.7)
