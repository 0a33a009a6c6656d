"""The first half of a step: one request, and the message that it adds."""

import attrs
import msgspec
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from retinue.agents import records
from retinue.agents.persona import Persona
from retinue.agents.replies import admit
from retinue.agents.turn import ActiveTurn
from retinue.messages.events import StepCompleted
from retinue.messages.failures import Failure, ModelFailure, RefusalFailure
from retinue.models.model import ModelRequest, ModelResponse
from retinue.models.options import ModelOptions, overlay
from retinue.models.stream import ModelStream

_STEPS_PER_YIELD = 8


async def take_step(turn: ActiveTurn, persona: Persona) -> Failure | None:
    job = turn.job
    request = await _request(turn, persona)
    # No request follows an abort, and a model that never waits does not hog the thread.
    due = (turn.progress.steps + 1) % _STEPS_PER_YIELD == 0
    await (checkpoint() if due else checkpoint_if_cancelled())
    model = persona.model_under(job.cell.root)
    stream = ModelStream(job, model)
    try:
        reply = await model.respond(request, stream)
    except BaseException:
        turn.partial = stream._partial()
        raise
    finally:
        usage = stream._bank()
        job.spend(usage)

    if isinstance(reply, ModelFailure):
        return msgspec.structs.replace(reply, usage=usage)
    if isinstance(reply, RefusalFailure):
        return reply
    if not isinstance(reply, ModelResponse):
        raise TypeError(f"{model!r} returned {type(reply).__name__}, not a ModelResponse.")
    message = admit(reply, f"{job.id}.{turn.progress.steps + 1}")
    if not stream._shown:
        stream.text(message.text)
    turn.commit(records.Stepped(message, reply.finish, stream._context_tokens))
    job.emit(StepCompleted(job.path, job.call_id, message, usage))
    return None


async def _request(turn: ActiveTurn, persona: Persona) -> ModelRequest:
    output = turn.send.output
    return ModelRequest(
        turn.agent._conversation.snapshot(),
        await persona.system_prompt(turn.context),
        (await persona.toolset(turn.job.cell.root)).offers,
        _options(turn, persona.options),
        output.schema if output else None,
    )


def _options(turn: ActiveTurn, options: ModelOptions) -> ModelOptions:
    if turn.send.options is not None:
        options = overlay(options, turn.send.options)
    if turn.progress.steps and options.tool_choice not in (None, "auto", "none"):
        return attrs.evolve(options, tool_choice=None)  # or the model could never answer
    return options
