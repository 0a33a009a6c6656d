"""A response's output items, and which of them each event is about."""

from collections import defaultdict, deque
from typing import Any

from retinue.models.model import ModelStream
from retinue.models.responses.drafts import Draft
from retinue.models.responses.events import Event


class Output:
    """Some servers omit an item's index, and some gateways change its id with every event."""

    def __init__(self, stream: ModelStream) -> None:
        self._stream = stream
        self._by_key: dict[tuple[str, object], Draft] = {}
        self._latest: dict[str, Draft] = {}
        self.drafts: list[Draft] = []

    def start(self, kind: str, event: Event) -> Draft:
        draft = self._latest[kind] = Draft(kind, self._stream)
        self.drafts.append(draft)
        for key in _keys(event) or [None]:
            self._by_key[kind, key] = draft
        return draft

    def find(self, kind: str, event: Event) -> Draft:
        """The item that `event` is about, which is a new one if it was never announced."""
        keys = _keys(event)
        for key in keys:
            draft = self._by_key.get((kind, key))
            # A server may give every item the same index, but an id names one for good.
            if draft and (not draft.done or isinstance(key, str) or not event.item):
                return draft
        draft = self._by_key.get((kind, None)) if keys else self._latest.get(kind)
        return draft if draft and not draft.done else self.start(kind, event)

    def complete(self, items: list[dict[str, Any]]) -> None:
        """Take from the last event's list of items whatever the stream left unfinished."""
        unmatched: defaultdict[str, deque[Draft]] = defaultdict(deque)
        for draft in self.drafts:
            unmatched[draft.kind].append(draft)
        listed = []
        for item in items:
            kind = kind_of(item)
            draft = unmatched[kind].popleft() if unmatched[kind] else self.start(kind, Event())
            if not draft.done:
                draft.finish(item)
            listed.append(draft)
        if len(listed) == len(self.drafts):
            self.drafts = listed


def kind_of(item: dict[str, Any]) -> str:
    return str(item.get("type", "message"))


def _keys(event: Event) -> list[object]:
    item = event.item or {}
    keys = (event.item_id, item.get("id") or item.get("call_id"), event.output_index)
    return [key for key in keys if isinstance(key, str | int) and key != ""]
