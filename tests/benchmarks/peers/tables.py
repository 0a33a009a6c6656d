"""Results as Markdown tables."""

from tests.benchmarks.peers.runs import collect


def advantage(metric, a, b):
    """How many times better `a` is than `b`. Rates are better high, everything else low."""
    if a is None or b is None or min(a, b) <= 0:
        return None
    return a / b if metric.endswith(("_per_cpu_s", "_per_wall_s")) else b / a


def cell(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def run_table(frameworks, workloads, repeat, *, ratio=False):
    """Print the medians and, with `ratio`, the first framework's advantage over the second."""
    medians, versions, failures = collect(frameworks, workloads, repeat)
    head = ["metric", *frameworks, *(["ratio"] if ratio else [])]
    rows = [head, ["---"] * len(head)]
    for metric, row in medians.items():
        values = [row.get(framework) for framework in frameworks]
        if ratio:
            values.append(advantage(metric, *values))
        rows.append([metric, *map(cell, values)])
    for row in rows:
        print("|", " | ".join(row), "|")
    print("\n" + ", ".join(f"{name} {number}" for name, number in sorted(versions.items())))
    return 1 if failures else 0
