"""Fuzz one target with atheris, for some seconds of CPU: `python -m tests.fuzz TARGET SECONDS`.

The inputs that fail are kept in `.cache/fuzz/TARGET`, and `--replay FILE` runs one of them again.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from tests.fuzz.target import MODULES, load


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("target", choices=MODULES)
    parser.add_argument("seconds", type=int, nargs="?", default=600)
    parser.add_argument("--replay", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.replay:
        print(load(options.target).run(options.replay.read_bytes()))
    elif find_spec("atheris") and find_spec("coverage"):
        sys.exit(fuzz(options.target, options.seconds))
    else:
        parser.error("First run: pip install atheris coverage")


def fuzz(name, seconds):
    faults = Path(".cache", "fuzz", name)
    faults.mkdir(parents=True, exist_ok=True)
    for old in faults.iterdir():
        old.unlink()
    with tempfile.TemporaryDirectory() as corpus:
        command = [sys.executable, "-m", "tests.fuzz.guided", name, str(seconds), corpus, faults]
        child = subprocess.run(command, stderr=subprocess.PIPE, errors="replace")
        if child.returncode:  # a hang or too much memory, whose input libFuzzer keeps
            return child.stderr[-5000:]
        print(f"{name}: {lines_reached(name, Path(corpus))}")
    return "\n".join(f"Fault: {path}" for path in sorted(faults.iterdir())) or 0


def lines_reached(name, corpus):
    """How much of the target's source runs, when the inputs that atheris kept are run again."""
    from coverage import Coverage

    coverage = Coverage(data_file=None, source_pkgs=["retinue"])
    coverage.start()
    target = load(name)
    for path in corpus.iterdir():
        with suppress(Exception):  # which has been kept as a fault
            target.run(path.read_bytes())
    coverage.stop()
    files = [coverage.analysis2(str(path)) for path in target.files()]
    lines, missed = (sum(len(file[column]) for file in files) for column in (1, 3))
    return f"{lines - missed} of {lines} statements ({1 - missed / lines:.0%})"


if __name__ == "__main__":
    main()
