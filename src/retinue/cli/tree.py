"""What each agent of a turn is doing, worked out from the events."""

from __future__ import annotations

from bisect import insort
from collections import Counter
from collections.abc import Iterator

import attrs
from rich.text import Text

from retinue.cli.terminal import count, dollars, duration, excerpt
from retinue.messages import events
from retinue.messages.parts import ToolCall
from retinue.messages.text import to_json
from retinue.messages.usage import NO_USAGE, Usage


@attrs.define(eq=False)
class Member:
    """One agent. Its usage includes its children's. A peer's turns add up."""

    name: str
    parent: Member | None
    children: list[Member] = attrs.Factory(list)
    status: str = "running"  # or how its last turn ended
    task: str = ""
    doing: str = "starting"
    calls: dict[str, ToolCall] = attrs.Factory(dict)  # running, but not those that delegate
    delegated: dict[str, Member] = attrs.Factory(dict)  # those, by call
    problem: str = ""  # what its parent was told, if it gave no answer
    since: float = 0.0
    past_seconds: float = 0.0
    past_usage: Usage = NO_USAGE
    turn_usage: Usage = NO_USAGE

    @property
    def usage(self) -> Usage:
        return self.past_usage + self.turn_usage

    def seconds(self, now: float) -> float:
        return self.past_seconds + (now - self.since if self.status == "running" else 0)

    def family(self) -> Iterator[Member]:
        """Itself and all below it, in the order of the tree."""
        yield self
        for child in self.children:
            yield from child.family()

    def lineage(self) -> Iterator[Member]:
        member: Member | None = self
        while member is not None:
            yield member
            member = member.parent


class Progress:
    def __init__(self, name: str, now: float) -> None:
        self.main = Member(name, None, since=now)
        self.members: dict[tuple[str, ...], Member] = {(): self.main}  # by path, less its first

    def apply(self, event: events.Event, now: float) -> None:
        if isinstance(event, events.TurnStarted):
            _start(self._member(event.path[1:], now), event.parent_call_id, now)
        elif member := self.members.get(event.path[1:]):
            _update(member, event, now)

    def _member(self, path: tuple[str, ...], now: float) -> Member:
        if path not in self.members:
            # A plain actor in between has no turns, and no row.
            above = (path[:length] for length in reversed(range(len(path))))
            parent = next(self.members[each] for each in above if each in self.members)
            self.members[path] = Member(path[-1], parent, since=now)
            insort(parent.children, self.members[path], key=_place)
        return self.members[path]


def _start(member: Member, call_id: str | None, now: float) -> None:
    member.status, member.doing, member.since = "running", "thinking", now
    if member.parent and (call := member.parent.calls.pop(call_id or "", None)):
        member.task, member.problem = summary(call), ""
        member.parent.delegated[call.id] = member


def _place(member: Member) -> int:
    """Copies start in any order, but are numbered as they are made. Peers have no number."""
    number = member.name.partition(" > ")[0].rpartition("#")[2]
    return int(number) if number.isdecimal() else 0


def _update(member: Member, event: events.Event, now: float) -> None:
    match event:
        case events.TextDelta():
            member.doing = "writing"
        case events.RequestRetried(failure=failure):
            member.doing = f"retrying: {excerpt(failure.message)}"
        case events.StepCompleted(usage=usage):
            member.doing = "thinking"
            for each in member.lineage():
                each.turn_usage += usage
        case events.ToolStarted(call=call):
            member.calls[call.id] = call
        case events.ToolFinished(result=result):
            member.calls.pop(result.call_id, None)
            if (child := member.delegated.pop(result.call_id, None)) and result.is_error:
                child.problem = excerpt(result.content)
        case events.HandedOff(to=to):
            member.name = f"{member.name.partition(' > ')[0]} > {to}"
        case events.TurnEnded(status=status, usage=usage):
            member.past_seconds = member.seconds(now)
            member.past_usage, member.turn_usage = member.past_usage + usage, NO_USAGE
            member.status = status


def summary(call: ToolCall) -> str:
    """A call's arguments in brief, without their names."""
    values = call.arguments.values()
    return excerpt(" ".join(each if isinstance(each, str) else to_json(each) for each in values))


# FOLD: Drawing a turn's agents as a tree that fits the screen, however many there are.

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
