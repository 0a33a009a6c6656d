"""What each agent of a turn is doing, worked out from the events."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterator

import attrs

from retinue.cli.terminal import excerpt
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
