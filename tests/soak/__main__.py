"""Soak one supervisor in random trouble. Needs Linux and the `dev` extra.

From the root of the repository: python -m tests.soak --turns 1000000
"""

import argparse
import faulthandler
import gc
import logging
import math
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import trio

from retinue import ProcessError
from tests.guarantees import checks
from tests.guarantees.models import PlannedCrash
from tests.soak import gauges
from tests.soak.ledger import Ledger
from tests.soak.world import World


class _LogCheck(logging.Handler):
    def __init__(self, ledger):
        super().__init__()
        self._ledger = ledger

    def emit(self, record):
        text = self.format(record)
        checks.safe_to_log(self._ledger, text)
        planned = record.exc_info and record.exc_info[0] in (PlannedCrash, ProcessError)
        self._ledger.expect(planned, f"Nothing should have logged this: {text}")


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    add = parser.add_argument
    add("--turns", type=int, default=1_000_000, help="those of subagents and peers count too")
    add("--seed", type=int, default=1, help="fixes what each user plans, but not the timing")
    add("--rounds", type=int, default=100, help="memory is sampled after each")
    add("--minutes", type=float, default=math.inf, help="start no round after this long")
    add("--patience", type=float, default=120, help="seconds after which a wait is a hang")
    options = parser.parse_args(arguments)
    if options.rounds < gauges.FEWEST_SAMPLES:
        parser.error(f"It takes {gauges.FEWEST_SAMPLES} rounds to tell whether memory is flat.")
    return options


def _show_sample(world):
    figures = "  ".join(f"{count:,} {name}" for name, count in world.samples[-1].items())
    print(f"{world.turns:>9,} turns  {time.process_time():6.1f} CPU s  {figures}", flush=True)


def main(arguments=None):
    options, ledger = _options(arguments), Ledger()
    logging.getLogger().addHandler(_LogCheck(ledger))
    logging.getLogger("retinue").setLevel(logging.DEBUG)
    logging.captureWarnings(True)
    warnings.simplefilter("always")
    sys.unraisablehook = lambda lost: ledger.expect(False, f"Unraisable: {lost}")
    gc.set_threshold(20_000)  # for speed
    trio._core._thread_cache.IDLE_TIMEOUT = 0.5  # or the check for threads would take ten seconds

    with TemporaryDirectory() as folder:
        world = World(ledger, Path(folder), options)
        trio.run(world.run, _show_sample)
    faulthandler.cancel_dump_traceback_later()
    if ledger.faults:
        return 1
    for kind, count in sorted(ledger.counts.items()):
        print(f"{count:>9,} {kind}")
    print(
        "Growth:", ", ".join(f"{n:+,} {name}" for name, n in gauges.growth(world.samples).items())
    )
    print(f"{world.turns:,} turns kept G1 to G6, stayed flat and left nothing.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
