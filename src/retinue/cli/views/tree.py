"""Drawing a turn's agents as a tree that fits the screen, however many there are."""

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from retinue.cli.figures import count, dollars, duration
from retinue.cli.terminal import excerpt
from retinue.cli.views.progress import Member, Progress, summary

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MARKS = {"done": ("✓", "green"), "failed": ("✗", "red"), "aborted": ("■", "yellow")}
_PRIORITY = {"failed": 0, "running": 1, "aborted": 2, "done": 3}
_FAILURES_FIRST = 3  # more of them would crowd out the agents that are at work


def draw(progress: Progress, now: float, width: int, height: int) -> list[Text]:
    """At most `height` lines. One of them counts the agents that have no line of their own."""
    members = list(progress.main.family())
    shown = set(members) if len(members) <= height else _choose(members, height - 1)
    rows = [
        (_title(member, guide, now), _activity(member), _figures(member, now))
        for member, guide in _walk(progress.main, shown, "", "")
    ]
    lines = list(_align(rows, width))
    if hidden := Counter(member.status for member in members if member not in shown):
        tally = ", ".join(f"{hidden[status]:,} {status}" for status in _PRIORITY if hidden[status])
        lines.append(Text(f"  and {hidden.total():,} more: {tally}"[:width], "dim"))
    return lines


def _choose(members: list[Member], room: int) -> set[Member]:
    """The agents that matter most now, each with those above it."""
    ranked = sorted(members, key=lambda member: _PRIORITY[member.status])
    failed = [member for member in ranked if member.status == "failed"]
    running = [member for member in ranked if member.status == "running"]
    shown = {members[0]}
    for member in failed[:_FAILURES_FIRST] + running + ranked:
        if len(shown) >= room:
            break
        if len(more := shown.union(member.lineage())) <= room:
            shown = more
    return shown


def _walk(member: Member, shown: set[Member], own: str, below: str) -> Iterator[tuple[Member, str]]:
    yield member, own
    children = [child for child in member.children if child in shown]
    for child in children:
        branch, trunk = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from _walk(child, shown, below + branch, below + trunk)


def _title(member: Member, guide: str, now: float) -> Text:
    mark = _MARKS.get(member.status) or (_SPINNER[int(now * 10) % len(_SPINNER)], "cyan")
    return Text.assemble((guide, "dim"), mark, " ", (excerpt(member.name), "bold"))


def _activity(member: Member) -> Text:
    if member.status == "done":
        return Text(member.task, "dim")
    if member.status != "running":
        problem = member.problem if member.status == "failed" else ""
        return Text(problem or member.status, _MARKS[member.status][1])
    if member.calls:
        call = next(iter(member.calls.values()))
        others = f"(+{len(member.calls) - 1}) " if len(member.calls) > 1 else ""
        return Text.assemble((excerpt(call.name), "cyan"), " ", (others, "dim"), summary(call))
    if working := sum(child.status == "running" for child in member.children):
        return Text(f"waiting for {count(working, 'agent')}")
    return Text.assemble(member.doing, (member.task and f" · {member.task}", "dim"))


def _figures(member: Member, now: float) -> list[str]:
    usage = member.usage
    return [duration(member.seconds(now)), f"{usage.total_tokens:,} tokens", dollars(usage)]


def _align(rows: list[tuple[Text, Text, list[str]]], width: int) -> Iterator[Text]:
    """Names and figures keep their room, and activities get the rest."""
    titles = min(max(title.cell_len for title, _, _ in rows), width // 2)
    columns = [max(map(len, column)) for column in zip(*(row[2] for row in rows), strict=True)]
    for title, activity, figures in rows:
        right = "".join(
            f"  {figure:>{size}}" for figure, size in zip(figures, columns, strict=True) if size
        )
        title.truncate(titles, overflow="ellipsis", pad=True)
        activity.truncate(max(1, width - titles - len(right) - 2), overflow="ellipsis", pad=True)
        line = Text.assemble(title, "  ", activity, (right, "dim"))
        line.truncate(width)
        yield line
