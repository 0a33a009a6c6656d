"""A stored conversation, as AG-UI's messages."""

from collections.abc import Iterator
from hashlib import sha256

from retinue.durable.address import Address
from retinue.durable.names import handle_for
from retinue.durable.survey import JournalTurn, turns_of
from retinue.messages.parts import File, Message
from retinue.messages.text import to_json
from retinue.serve.ag_ui import wire
from retinue.serve.ag_ui.inputs import RunMessage
from retinue.serve.ag_ui.wire import Json


class Thread:
    def __init__(self, address: Address, messages: list[RunMessage]) -> None:
        self.address = address
        self._messages = messages

    def key(self, question: RunMessage) -> str:
        """Not the run's id, because a client that tries again makes up another."""
        return f"ag-ui:{sha256(question.id.encode()).hexdigest()}"

    def handle_id(self, question: RunMessage) -> str:
        if question.id.startswith(wire.STORED):
            return question.id.removeprefix(wire.STORED)
        return handle_for(self.address._agent, self.key(question))

    async def turns(self) -> list[JournalTurn]:
        return await turns_of(self.address._hosting.link, self.address.kind, self.address.id)

    def snapshot(self, turns: list[JournalTurn]) -> list[Json]:
        """A question keeps the id that the front end gave it, and with that its place."""
        given = {self.handle_id(each): each.id for each in self._messages if each.role == "user"}
        messages: list[Json] = []
        for turn in turns:
            turn_id = turn.handle or f"earlier-{len(messages)}"
            converted = list(_messages(turn, turn_id))
            if converted and converted[0]["role"] == "user":
                converted[0]["id"] = given.get(turn_id, wire.STORED + turn_id)
            messages += converted
        return messages


def _messages(turn: JournalTurn, turn_id: str) -> Iterator[Json]:
    steps = 0
    for position, message in enumerate(turn.messages):
        if message.role == "user":
            yield _said(message, f"{wire.STORED}{turn_id}-{position}")
        elif message.role == "assistant":
            steps += 1
            yield from _step(message, wire.step_id(turn_id, steps))
        for result in message.results:
            yield wire.present(
                id=wire.result_id(result.call_id),
                role="tool",
                toolCallId=result.call_id,
                content=result.content,
                metadata=wire.result_metadata(result),
            )


def _said(message: Message, id: str) -> Json:
    """Files are only named, since clients refuse an event of more than a few megabytes."""
    files = [f"[Attached: {p.name or p.media_type}]" for p in message.parts if type(p) is File]
    return {"id": id, "role": "user", "content": "\n".join([message.text, *files])}


def _step(message: Message, id: str) -> Iterator[Json]:
    if reasoning := wire.reasoning_of(message):
        yield {"id": wire.reasoning_id(id), "role": "reasoning", "content": reasoning}
    calls = [
        wire.typed(
            "function", id=c.id, function={"name": c.name, "arguments": to_json(c.arguments)}
        )
        for c in message.calls
    ]
    yield wire.present(
        id=id, role="assistant", content=message.text or None, toolCalls=calls or None
    )
