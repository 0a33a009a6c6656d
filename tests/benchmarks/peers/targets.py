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


def advantage(metric, a, b):
    """How many times better `a` is than `b`. Rates are better high, everything else low."""
    if a is None or b is None or min(a, b) <= 0:
        return None
    return a / b if metric.endswith(("_per_cpu_s", "_per_wall_s")) else b / a


def standings(medians):
    """Each metric with its peer and target, and the ratios of Retinue and of the floor."""
    for metric, (peer, target) in TARGETS.items():
        if row := medians.get(metric):
            ours = row.get("retinue"), row.get("floor")
            yield metric, peer, target, *[advantage(metric, each, row.get(peer)) for each in ours]
