"""How Retinue stands against the ratios that it aims for."""

TARGETS = {
    "turn us": ("agno", 6),
    "long 200_ms": ("agno", 12),
    "fanout ms": ("agno", 4),
    "many wall_s": ("agno", 3),
    "many added_mib": ("agno", 2),
    "idle kib": ("agno", 1),
    "stream_http us_per_delta": ("agno", 3),
    "stream_paced us_per_delta": ("agno", 2),
    "import wall_ms": ("agno", 3),
    "ask sequential_per_cpu_s": ("pykka", 2),
    "ask pipelined_per_cpu_s": ("pykka", 1),
}

COMPARED = "retinue", "floor", "floor-guarded"

_RATES = "_per_cpu_s", "_per_wall_s"  # these are better high, and all else low


def best(metric, values):
    return max(values) if metric.endswith(_RATES) else min(values)


def advantage(metric, a, b):
    """How many times better `a` is than `b`."""
    if a is None or b is None or min(a, b) <= 0:
        return None
    return a / b if metric.endswith(_RATES) else b / a


def standings(figures):
    """Each metric with its peer and target, and the ratio of each of `COMPARED`."""
    for metric, (peer, target) in TARGETS.items():
        if row := figures.get(metric):
            ours = map(row.get, COMPARED)
            yield metric, peer, target, *[advantage(metric, each, row.get(peer)) for each in ours]
