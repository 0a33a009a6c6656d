"""The scripted model and tool that every framework shares."""

import itertools
from collections import Counter
from dataclasses import dataclass

PROMPT = "go"
CALLS = Counter()
CALL_IDS = itertools.count()


async def add(a: int, b: int) -> int:
    """Add two integers."""
    CALLS["add"] += 1
    return a + b


@dataclass(frozen=True)
class Script:
    """Call `add` for `steps` steps (or `child` `children` times at once), then answer.

    Each call is built from the previous result, so the answer proves that results flowed back.
    """

    steps: int = 0
    children: int = 0
    delay: float = 0.0

    async def reply(self, results, sleep):
        """Map the last step's tool results to final text or to [(id, tool, JSON arguments)]."""
        CALLS["model"] += 1
        if self.delay:
            await sleep(self.delay)
        if self.children:
            if results:
                return f"done {results.count('done 0')}"
            return [(f"c{next(CALL_IDS)}", "child", '{"task":"go"}') for _ in range(self.children)]
        total = int(results[0]) if results else 0
        if total == self.steps:
            return f"done {total}"
        return [(f"c{next(CALL_IDS)}", "add", f'{{"a":{total},"b":1}}')]


def trailing(messages, is_result):
    """The tool results at the end of a history, found without walking all of it."""
    return itertools.takewhile(is_result, reversed(messages))
