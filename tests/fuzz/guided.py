"""The process that atheris runs in. It never returns, so the command starts it as a child."""

import os
import random
import sys
import time
import traceback
from collections import Counter
from hashlib import sha256
from pathlib import Path

import atheris


def main(name, seconds, corpus, faults):
    with atheris.instrument_imports(include=["retinue"]):
        from tests.fuzz.mutation import MAX_SIZE, Mutator
        from tests.fuzz.target import load

        target = load(name)
        for number, seed in enumerate(target.seeds):
            Path(corpus, f"seed-{number}").write_bytes(seed)
            target.run(seed)  # Retinue imports much only when it is used
    mutator, outcomes = Mutator(target), Counter()
    deadline = time.process_time() + int(seconds)  # libFuzzer's own limit is on the wall clock

    def mutate(data, max_size, seed):
        if seed % 10 == 0:
            return atheris.Mutate(data, max_size)
        return mutator(data, random.Random(seed))[:max_size]

    def run(data):
        try:
            outcomes[target.run(data)] += 1
        except Exception as error:
            outcomes["FAULT"] += 1
            _keep(data, error, Path(faults))
        if time.process_time() > deadline:
            print(f"{name}: {outcomes.total():,} inputs, {dict(outcomes)}", flush=True)
            os._exit(0)

    options = [f"-max_len={MAX_SIZE}", "-len_control=0", "-timeout=60"]
    options += [f"-artifact_prefix={faults}/"]
    atheris.Setup([name, *options, corpus], run, custom_mutator=mutate)
    atheris.Fuzz()


def _keep(data, error, folder):
    """Keep the shortest input for each place that raises, and go on, so that one run finds all."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = sha256(f"{last.filename}:{last.lineno}".encode()).hexdigest()[:8]
    path = folder / f"{type(error).__name__}-{last.name}-{place}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)


if __name__ == "__main__":
    main(*sys.argv[1:])
