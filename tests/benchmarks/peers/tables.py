"""Comparing results, and printing them as Markdown tables."""

RATES = "_per_cpu_s", "_per_wall_s"  # These are better high, and all other metrics low.


def best(metric, values):
    return max(values) if metric.endswith(RATES) else min(values)


def advantage(metric, a, b):
    """How many times better `a` is than `b`."""
    if a is None or b is None or min(a, b) <= 0:
        return None
    return a / b if metric.endswith(RATES) else b / a


def cell(value):
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(head, rows):
    for row in [head, ["---"] * len(head), *rows]:
        print("|", " | ".join(map(cell, row)), "|")
    print()


def print_figures(figures, frameworks, *, ratio=False):
    """With `ratio`, also the first framework's advantage over the second."""
    rows = []
    for metric, row in figures.items():
        values = [row.get(framework) for framework in frameworks]
        rows.append([metric, *values, *([advantage(metric, *values)] if ratio else [])])
    print_table(["metric", *frameworks, *(["ratio"] if ratio else [])], rows)
