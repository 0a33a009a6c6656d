"""The agent libraries' results as a picture. Needs matplotlib."""

from tests.benchmarks.peers.tables import cell

LIBRARIES = "retinue", "retinue-asyncio", "agno", "langgraph", "openai-agents", "pydantic-ai"
PANELS = {
    "turn us": "A turn, CPU µs",
    "long 200_ms": "200 steps, CPU ms",
    "fanout ms": "100 subagents, CPU ms",
    "many wall_s": "1,000 turns at once, seconds",
    "many added_mib": "1,000 turns at once, added MiB",
    "idle kib": "An idle agent, KiB",
    "stream_http us_per_delta": "A delta in a burst, CPU µs",
    "stream_paced us_per_delta": "A paced delta, CPU µs",
    "import wall_ms": "Import, ms",
}


def draw(figures, path):
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6), layout="constrained")
    figure.suptitle("Overhead with a scripted model. Shorter is better.")
    panels = figure.subplots(3, 3, sharey=True).flat
    colours = ["#1f6feb" if name.startswith("retinue") else "#afb8c1" for name in LIBRARIES]
    for axes, (metric, title) in zip(panels, PANELS.items(), strict=True):
        values = [figures.get(metric, {}).get(name) for name in LIBRARIES]
        bars = axes.barh(LIBRARIES, [value or 0 for value in values], color=colours)
        axes.bar_label(bars, [*map(cell, values)], padding=3, fontsize=9)
        axes.set_title(title, loc="left", fontsize=10)
        axes.set_xticks([])
        axes.margins(x=0.22)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "retinue"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
