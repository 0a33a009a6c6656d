"""What the fuzzer needs to know of a reader of outside bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import trio
import trio.testing

SHARED = Path(__file__).parents[3] / "shared"
SOURCE = Path(find_spec("retinue").origin).parent  # not imported, so that coverage can start first

MODULES = {
    "anthropic": "providers",
    "responses": "providers",
    "gemini": "providers",
    "chat": "providers",
    "frames": "frames",
    "records": "records",
    "teams": "team_files",
}


@dataclass
class Target:
    """`run` takes one input and names its outcome. Anything that it raises is a fault.

    An input is a sequence of units, such as events or lines, with `separator` between them.
    `sources` are globs below the package, for the files whose coverage counts.
    """

    run: Callable[[bytes], str]
    seeds: list[bytes]
    separator: bytes
    sources: list[str]

    def files(self):
        return sorted({path for glob in self.sources for path in SOURCE.glob(glob)})


def load(name):
    return import_module(f"tests.fuzz.{MODULES[name]}").target(name)


def run_virtually(function, *args):
    """Run under a virtual clock, on which a hang is a `TooSlowError` at once."""

    async def main():
        with trio.fail_after(300):
            return await function(*args)

    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
