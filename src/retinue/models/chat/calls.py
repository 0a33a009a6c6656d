"""Tool calls, put together from their deltas."""

from typing import Any

import attrs

from retinue.messages.parts import ToolCall
from retinue.messages.text import to_json
from retinue.models.chat.chunks import CallDelta, Function
from retinue.models.protocols.codec import read_call, storable


@attrs.define
class _Draft:
    id: str = ""
    name: str = ""
    arguments: list[str] = attrs.Factory(list)
    native: dict[str, Any] | None = None


class Calls:
    """A delta's `index` is only a hint: servers omit it, or use the same one for every call."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._by_key: dict[int | str, _Draft] = {}

    def add(self, delta: CallDelta) -> None:
        function = delta.function or Function()
        draft = self._continued(delta, function.name)
        if draft is None:
            self._drafts.append(draft := _Draft())
        for key in (delta.index, delta.id or None):
            if key is not None:
                self._by_key[key] = draft
        draft.id = draft.id or delta.id or ""
        if function.name and function.name != draft.name:  # some repeat it, and some split it
            draft.name += function.name
        if piece := function.arguments:
            draft.arguments.append(piece if isinstance(piece, str) else to_json(piece))
        if delta.extra_content:
            draft.native = storable({"extra_content": delta.extra_content})

    def _continued(self, delta: CallDelta, name: str | None) -> _Draft | None:
        """The call that `delta` adds to, or `None` if it starts one."""
        if delta.index is not None:
            draft = self._by_key.get(delta.index)
        else:
            draft = self._by_key.get(delta.id or "") or (self._drafts[-1] if self._drafts else None)
        if draft is None or not name or not draft.name:
            return draft
        if delta.id and draft.id and delta.id != draft.id:
            return None
        return None if _restarts(draft, delta) else draft

    def parts(self) -> list[ToolCall]:
        return [
            read_call(draft.id, draft.name, "".join(draft.arguments), draft.native)
            for draft in self._drafts
            if draft.name or draft.arguments
        ]


def _restarts(draft: _Draft, delta: CallDelta) -> bool:
    """Whether a named delta, whose id tells nothing, follows a call that is already whole."""
    function = delta.function or Function()
    if not draft.arguments or not draft.arguments[-1].rstrip().endswith("}"):
        return False
    if function.name == draft.name and not str(function.arguments).lstrip().startswith("{"):
        return False
    return read_call("", "", "".join(draft.arguments)).malformed is None
