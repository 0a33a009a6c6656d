"""Running each pair of a framework and a workload in a process of its own."""

import importlib.metadata
import itertools
import json
import platform
import subprocess
import sys

from tests.benchmarks.peers.frameworks.actors import Autogen, Pykka
from tests.benchmarks.peers.frameworks.agno import Agno
from tests.benchmarks.peers.frameworks.floors import Floor, GuardedFloor
from tests.benchmarks.peers.frameworks.langgraph import LangGraph
from tests.benchmarks.peers.frameworks.openai import OpenAIAgents, OpenAISDK
from tests.benchmarks.peers.frameworks.pydantic_ai import PydanticAI
from tests.benchmarks.peers.frameworks.retinue import Retinue, RetinueOnAsyncio
from tests.benchmarks.peers.sandbox import isolated
from tests.benchmarks.peers.tables import best
from tests.benchmarks.peers.workloads import WORKLOADS

FRAMEWORKS = {
    "retinue": Retinue,
    "retinue-asyncio": RetinueOnAsyncio,
    "pydantic-ai": PydanticAI,
    "openai-agents": OpenAIAgents,
    "langgraph": LangGraph,
    "agno": Agno,
    "openai-sdk": OpenAISDK,
    "autogen-core": Autogen,
    "pykka": Pykka,
    "floor": Floor,
    "floor-guarded": GuardedFloor,
}


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def run_pair(framework, workload):
    cls = FRAMEWORKS[framework]
    with isolated():
        metrics = cls().drive(WORKLOADS[workload])
    versions = {name: version(name) for name in cls.packages}
    versions["python"] = platform.python_version()
    return {"framework": framework, "workload": workload, "metrics": metrics, "versions": versions}


def collect(frameworks, workloads, repeat):
    """Run the frameworks in turn, `repeat` processes each; the JSON lines go to stderr.

    Returns ({metric: {framework: its best}}, versions, number of failed processes). The best, as
    the neighbours of a shared machine can halve its speed for minutes, and never raise it.
    """
    samples, versions, failures = {}, {}, 0
    for _, workload, framework in itertools.product(range(repeat), workloads, frameworks):
        if workload not in FRAMEWORKS[framework].workloads:
            continue
        command = [sys.executable, "-m", __package__, framework, workload]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode:
            print(f"FAILED: {framework} {workload}")
            failures += 1
            continue
        print(done.stdout, end="", file=sys.stderr)
        result = json.loads(done.stdout)
        versions |= result["versions"]
        for metric, value in result["metrics"].items():
            samples.setdefault(f"{workload} {metric}", {}).setdefault(framework, []).append(value)
    figures = {
        metric: {framework: best(metric, values) for framework, values in row.items()}
        for metric, row in samples.items()
    }
    return figures, versions, failures
