"""Framework overhead of Retinue, of peer agent libraries, and of a hand-written trio floor.

From the top of the checkout, run `python -m tests.benchmarks.peers` with:

    FRAMEWORK WORKLOAD       one pair, one JSON line
    all [WORKLOAD]           every pair, each in its own process, as a table
    versus A B [WORKLOAD]    A and B in turn; a ratio above 1 means that A is better

Linux only (it reads /proc). Only the frameworks that are run are needed: docs/benchmarks.md lists
them. Times are process CPU time unless the metric says "wall"; the garbage collector stays on.
"""

import argparse
import json
import sys

from tests.benchmarks.peers.plot import draw
from tests.benchmarks.peers.runs import FRAMEWORKS, collect, run_pair
from tests.benchmarks.peers.tables import print_figures
from tests.benchmarks.peers.workloads import WORKLOADS


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    for name in (*FRAMEWORKS, "all", "versus"):
        mode = modes.add_parser(name)
        if name == "all":
            mode.add_argument("--plot", metavar="FILE", help="draw the results, as SVG")
        if name == "versus":
            mode.add_argument("a", choices=FRAMEWORKS)
            mode.add_argument("b", choices=FRAMEWORKS)
        mode.add_argument("workload", choices=WORKLOADS, nargs="?", help="omit for every workload")
        mode.add_argument("--repeat", type=int, default=3, help="processes per pair in a table")
    return parser, parser.parse_args()


def run_table(names, workloads, args):
    figures, versions, failures = collect(names, workloads, args.repeat)
    print_figures(figures, names, ratio=args.mode == "versus")
    print(", ".join(f"{name} {number}" for name, number in sorted(versions.items())), end="\n\n")
    if args.mode == "all" and args.plot:
        draw(figures, args.plot)
    return 1 if failures else 0


def main():
    parser, args = parse_arguments()
    if not __debug__:
        parser.error("the workloads check their results with assert; do not use -O")
    workloads = [args.workload] if args.workload else list(WORKLOADS)
    if args.mode == "all":
        return run_table(list(FRAMEWORKS), workloads, args)
    names = [args.a, args.b] if args.mode == "versus" else [args.mode]
    workloads = [w for w in workloads if all(w in FRAMEWORKS[name].workloads for name in names)]
    if not workloads:
        parser.error(f"no such workload for {' and '.join(names)}")
    if args.mode == "versus" or args.workload is None:
        return run_table(names, workloads, args)
    print(json.dumps(run_pair(args.mode, args.workload)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
