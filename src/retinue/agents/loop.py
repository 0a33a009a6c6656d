"""The turn loop. It reads what to do next from the turn's progress, never from where it was."""

from retinue.agents import records
from retinue.agents.base import Answer
from retinue.agents.calls import run_calls
from retinue.agents.persona import Persona
from retinue.agents.sends import user_message
from retinue.agents.step import take_step
from retinue.agents.turn import ActiveTurn
from retinue.errors import text_of
from retinue.messages.failures import Failure, ParseFailure
from retinue.messages.turn import StopReason

_REPAIR = "That answer cannot be used: {}\nReply again, with only JSON that fits the schema."


async def run_turn(turn: ActiveTurn, persona: Persona) -> Answer | Failure:
    progress = turn.progress
    while True:
        if progress.waiting:
            await run_calls(turn, await persona.toolset(turn.job.cell.root))
        elif progress.answered:
            if outcome := _conclude(turn):
                return outcome
        elif reason := _reason_to_stop(turn):
            return _stopped(turn, reason)
        elif failure := await take_step(turn, persona):
            return failure


def _reason_to_stop(turn: ActiveTurn) -> StopReason | None:
    """Why the turn may not make another request."""
    limits, step = turn.agent._limits, turn.progress.step
    if step and step.finish == "max-output":
        return "max-output"
    if turn.stopping:
        return "stop"
    if turn.progress.steps >= limits.max_steps:
        return "max-steps"
    if step and limits.max_context_tokens and step.context_tokens >= limits.max_context_tokens:
        return "token-limit"
    return None


def _conclude(turn: ActiveTurn) -> Answer | Failure | None:
    """Read the model's answer, or ask it for a better one."""
    step, output = turn.progress.step, turn.send.output
    assert step is not None
    text = step.message.text
    try:
        response = text if output is None else output.parse(text)
    except ValueError as error:
        cause = text_of(error)
        if reason := _reason_to_stop(turn):
            return _stopped(turn, reason, cause)
        if turn.progress.repairs >= turn.agent._limits.output_retries:
            return ParseFailure(f"The model's answer does not fit the output: {cause}", cause, text)
        turn.commit(records.Prompted(user_message(_REPAIR.format(cause))))
        return None
    return Answer(response, "max-output" if step.finish == "max-output" else None)


def _stopped(turn: ActiveTurn, reason: StopReason, cause: str = "") -> Answer | Failure:
    step = turn.progress.step
    text = step.message.text if step else ""
    if turn.send.output is None:
        return Answer(text, reason)
    message = f"The turn stopped ({reason}) before the model gave a valid output."
    return ParseFailure(message, cause or message, text)
