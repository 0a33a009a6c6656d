"""The tree of a turn's agents and actions: what each is doing, and a drawing that fits the screen.

It is worked out from the events alone, so it is the same whichever process runs the turn.
"""

from __future__ import annotations

from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Literal

import attrs
from rich.text import Text

from retinue.cli.display import action_detail
from retinue.cli.terminal import count, dollars, duration, excerpt
from retinue.messages import events
from retinue.messages.actions import Action, ActionState
from retinue.messages.history import TurnStatus
from retinue.messages.parts import ToolCall
from retinue.messages.text import to_json
from retinue.messages.usage import NO_USAGE, Usage

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MARKS = {"done": ("✓", "green"), "failed": ("✗", "red"), "aborted": ("■", "yellow")}
_PRIORITY = {"failed": 0, "running": 1, "aborted": 2, "done": 3}
_FAILURES_FIRST = 3  # More of them would crowd out the agents that are at work.
_ENDED_ACTIONS = 10  # Only the last ones of each status keep a line.
_STATUSES: dict[ActionState, TurnStatus] = {
    "done": "done", "failed": "failed", "unknown": "failed", "cancelled": "aborted",
}  # fmt: skip


@attrs.define(eq=False)
class _Node:
    """An agent or action. Usage includes its children's. A peer's figures cover all its turns."""

    name: str
    parent: _Node | None
    children: list[_Node] = attrs.Factory(list)
    status: TurnStatus | Literal["running"] = "running"
    task: str = ""
    doing: str = "starting"
    calls: dict[str, ToolCall] = attrs.Factory(dict)  # the running calls of plain tools
    waiting: set[str] = attrs.Factory(set)  # the ids of those whose results come from outside
    delegated: dict[str, _Node] = attrs.Factory(dict)  # the children at work, by call id
    problem: str = ""  # what its parent was told, if it gave no answer
    since: float = 0.0
    past_seconds: float = 0.0
    past_usage: Usage = NO_USAGE
    turn_usage: Usage = NO_USAGE
    action: Action | None = None

    @property
    def usage(self) -> Usage:
        return self.past_usage + self.turn_usage

    def seconds(self, now: float) -> float:
        return self.past_seconds + (now - self.since if self.status == "running" else 0)

    def subtree(self) -> Iterator[_Node]:
        """This node and all below it, in the order in which they are drawn."""
        yield self
        for child in self.children:
            yield from child.subtree()

    def with_ancestors(self) -> Iterator[_Node]:
        node: _Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def apply(self, event: events.Event, now: float) -> None:
        match event:
            case events.TurnStarted(parent_call_id=call_id):
                self.status, self.doing, self.since = "running", "thinking", now
                if self.parent and (call := self.parent.calls.pop(call_id or "", None)):
                    self.task, self.problem = brief_arguments(call), ""
                    self.parent.delegated[call.id] = self
            case events.TextDelta():
                self.doing = "writing"
            case events.RequestRetried(failure=failure):
                self.doing = f"retrying: {excerpt(failure.message)}"
            case events.StepCompleted(usage=usage):
                self.doing = "thinking"
                for node in self.with_ancestors():
                    node.turn_usage += usage
            case events.ToolStarted(call=call):
                self.calls[call.id] = call
            case events.ToolWaiting(call_id=call_id):
                self.waiting.add(call_id)
            case events.ToolFinished(result=result):
                self.waiting.discard(result.call_id)
                self.calls.pop(result.call_id, None)
                if (child := self.delegated.pop(result.call_id, None)) and result.is_error:
                    child.problem = excerpt(result.content)
            case events.HandedOff(to=to):
                self.name = f"{self.name.partition(' > ')[0]} > {to}"
            case events.TurnEnded(status=status, usage=usage):
                self.past_seconds = self.seconds(now)
                self.past_usage, self.turn_usage = self.past_usage + usage, NO_USAGE
                self.status = status


class Tree:
    def __init__(self, name: str, now: float) -> None:
        self._main = _Node(name, None, since=now)
        # A node's key is its agent's path, without the main agent's name.
        self._nodes: dict[tuple[str, ...], _Node] = {(): self._main}
        self._actions: dict[tuple[_Node, str], _Node] = {}  # the open ones, by workflow and name
        self._ended: defaultdict[str, deque[_Node]] = defaultdict(deque)
        self._dropped = Counter[str]()

    @property
    def has_ended(self) -> bool:
        return self._main.status != "running"

    def apply(self, event: events.Event, now: float) -> None:
        path = event.path[1:]
        if isinstance(event, events.TurnStarted) and path not in self._nodes:
            # A plain actor between two agents has no turns, and so has no node.
            above = (path[:length] for length in reversed(range(len(path))))
            parent = next(self._nodes[each] for each in above if each in self._nodes)
            self._nodes[path] = _Node(path[-1], parent, since=now)
            insort(parent.children, self._nodes[path], key=_copy_number)
        if (node := self._nodes.get(path)) and isinstance(event, events.ACTION_EVENTS):
            self._apply_action(node, event.action, now)
        elif node:
            node.apply(event, now)

    def _apply_action(self, workflow: _Node, action: Action, now: float) -> None:
        workflow.doing, key = "running", (workflow, action.name)
        if (node := self._actions.get(key)) is None:
            self._actions[key] = node = _Node(action.name, workflow, since=now, action=action)
            insort(workflow.children, node, key=_copy_number)
        node.action = action
        if action.ended_at is None:
            return
        del self._actions[key]
        node.status = _STATUSES[action.state]
        node.past_seconds = (action.ended_at - action.started_at).total_seconds()
        (ended := self._ended[node.status]).append(node)
        if len(ended) > _ENDED_ACTIONS and (oldest := ended.popleft()).parent:
            oldest.parent.children.remove(oldest)
            self._dropped[oldest.status] += 1

    def draw(self, now: float, width: int, height: int) -> list[Text]:
        """At most `height` lines. The last counts the agents and actions that have none."""
        nodes = list(self._main.subtree())
        has_room = len(nodes) + bool(self._dropped) <= height
        shown = set(nodes) if has_room else _choose(nodes, height - 1)
        rows = [
            (_title(node, guide, now), _activity(node), _figures(node, now))
            for node, guide in _walk(self._main, shown, "", "")
        ]
        lines = list(_align(rows, width))
        if hidden := self._dropped + Counter(node.status for node in nodes if node not in shown):
            tally = ", ".join(f"{hidden[each]:,} {each}" for each in _PRIORITY if hidden[each])
            lines.append(Text(f"  and {hidden.total():,} more: {tally}"[:width], "dim"))
        return lines


def _copy_number(node: _Node) -> int:
    """Copies start in any order, but are numbered as they are made. Peers have no number."""
    if node.action is not None:
        return -1
    number = node.name.partition(" > ")[0].rpartition("#")[2]
    return int(number) if number.isdecimal() else 0


def brief_arguments(call: ToolCall) -> str:
    """A call's arguments in brief, without their names."""
    values = call.arguments.values()
    return excerpt(" ".join(each if isinstance(each, str) else to_json(each) for each in values))


def _choose(nodes: list[_Node], lines: int) -> set[_Node]:
    """The agents that matter most now, each with those above it."""
    ranked = sorted(nodes, key=lambda node: _PRIORITY[node.status])
    failed = [node for node in ranked if node.status == "failed"]
    running = [node for node in ranked if node.status == "running"]
    shown = {nodes[0]}
    for node in failed[:_FAILURES_FIRST] + running + ranked:
        if len(shown) >= lines:
            break
        if len(more := shown.union(node.with_ancestors())) <= lines:
            shown = more
    return shown


def _walk(node: _Node, shown: set[_Node], own: str, below: str) -> Iterator[tuple[_Node, str]]:
    """Each shown node with its guide lines. `own` is this node's, and `below` starts the others."""
    yield node, own
    children = [child for child in node.children if child in shown]
    for child in children:
        branch, trunk = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from _walk(child, shown, below + branch, below + trunk)


def _title(node: _Node, guide: str, now: float) -> Text:
    mark = _MARKS.get(node.status) or (_SPINNER[int(now * 10) % len(_SPINNER)], "cyan")
    return Text.assemble((guide, "dim"), mark, " ", (excerpt(node.name), "bold"))


def _activity(node: _Node) -> Text:
    if action := node.action:
        state = action.state if action.state in ("waiting", "cancelled") else ""
        colour = "red" if node.status == "failed" else "yellow"
        return Text(excerpt(f"{state} {action_detail(action)}"), colour)
    if node.status == "done":
        return Text(node.task, "dim")
    if node.status != "running":
        problem = node.problem if node.status == "failed" else ""
        return Text(problem or node.status, _MARKS[node.status][1])
    if node.calls:
        call = next(iter(node.calls.values()))
        others = f"(+{len(node.calls) - 1}) " if len(node.calls) > 1 else ""
        verb = "waiting for " if call.id in node.waiting else ""
        return Text.assemble(
            verb, (excerpt(call.name), "cyan"), " ", (others, "dim"), brief_arguments(call)
        )
    if working := sum(child.status == "running" and not child.action for child in node.children):
        return Text(f"waiting for {count(working, 'agent')}")
    return Text.assemble(node.doing, (node.task and f" · {node.task}", "dim"))


def _figures(node: _Node, now: float) -> list[str]:
    usage = node.usage
    tokens = "" if node.action else f"{usage.total_tokens:,} tokens"
    return [duration(node.seconds(now)), tokens, dollars(usage)]


def _align(rows: list[tuple[Text, Text, list[str]]], width: int) -> Iterator[Text]:
    """Names and figures keep their width, and activities get the rest."""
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
