"""Records that were read from a store, which may be damaged, applied to a conversation."""

from retinue.agents import records
from retinue.agents.state import Conversation
from retinue.messages.history import Checker, digest
from retinue.messages.parts import Message, ToolResult
from retinue.runtime.hosted.formats import corrupt


def replay(conversation: Conversation, record: records.Record) -> None:
    """Raises `STORE_CORRUPT` for a record that is out of order, or would break the history (G3)."""
    if fault := digest(_messages_in(record), Checker, Checker).fault:
        raise corrupt(fault)
    try:
        if isinstance(record, records.Stepped) and conversation.progress.waiting:
            raise LookupError
        conversation.apply(record)
    except (AttributeError, LookupError):
        raise corrupt("the journal is out of order") from None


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
