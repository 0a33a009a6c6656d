"""Results as Markdown tables."""

from tests.benchmarks.peers.targets import COMPARED, advantage, standings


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


def print_standings(figures):
    print_table(["metric", "peer", "target", *COMPARED], standings(figures))
