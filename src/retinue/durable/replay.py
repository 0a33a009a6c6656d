"""Records that were read from a store, which may be damaged, applied to a conversation."""

from retinue.agents import records
from retinue.agents.state import Conversation
from retinue.durable.formats import corrupt
from retinue.messages.history import Checker, digest
from retinue.messages.parts import Message, ToolResult
from retinue.models.protocols.codec import storable


def replay(conversation: Conversation, record: records.Record) -> None:
    """Raises `STORE_CORRUPT` for a record that is out of order, or would break the history (G3)."""
    try:
        _check(_messages_in(record))
    except ValueError as error:
        raise corrupt(error) from None
    try:
        if isinstance(record, records.Stepped) and conversation.progress.waiting:
            raise LookupError
        conversation.apply(record)
    except (AttributeError, LookupError):
        raise corrupt("the journal is out of order") from None


def _check(messages: tuple[Message, ...]) -> None:
    """The rules of `history=`, without the copy that it makes of every text and file."""
    if fault := digest(messages, Checker, Checker).fault:
        raise ValueError(fault)
    for part in (part for message in messages for part in message.parts):
        for name in ("arguments", "native"):
            if data := getattr(part, name, None):
                storable(data)


def _messages_in(record: records.Record) -> tuple[Message, ...]:
    match record:
        case records.Began() | records.Steered() | records.Rejected():
            return (record.message,)
        case records.Reset() | records.Summarised():
            return record.messages
        case records.Stepped(message):  # whose calls will get their results
            results = tuple(ToolResult(call.id, call.name, "") for call in message.calls)
            return message, Message("tool", results)
    return ()
