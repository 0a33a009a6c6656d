"""The first half of a step: one request, and the message that it adds."""

from collections.abc import Callable
from functools import partial

import attrs
from msgspec.structs import replace
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from retinue.actors.elsewhere import strays_as_errors
from retinue.agents import omissions, records
from retinue.agents.budgets import release_requests, reserve_request
from retinue.agents.hooks import call_back, expect
from retinue.agents.overrides import Overrides
from retinue.agents.persona import Persona
from retinue.agents.replies import admit
from retinue.agents.turn import ActiveTurn
from retinue.messages.failures import Failure, ModelFailure, RefusalFailure
from retinue.messages.history import Draft, Snapshot
from retinue.messages.usage import Usage
from retinue.models.model import (
    ModelOptions,
    ModelOutcome,
    ModelRequest,
    ModelResponse,
    RequestTracker,
    only_reads,
    overlay,
)

_STEPS_PER_YIELD = 8


async def take_step(turn: ActiveTurn, persona: Persona) -> Failure | None:
    job, meters = turn.job, turn.meters
    if turn.journal is not None:
        await turn.journal.sync()
        await turn.journal.proceed()
    model = persona.model_under(job.cell.root)
    registry, output = persona.registry, turn.send.output
    turn.toolset = registry._fixed or await registry._toolset(job.cell.root, model.native_search)
    history, recovery = turn.conversation.snapshot(), turn.conversation.recovery
    request = ModelRequest(
        history if recovery is None else recovery.applied_to(history),
        None if persona.system is None else await persona.system_prompt(turn.context),
        turn.toolset.offers,
        _options(turn, persona.options),
        output.schema if output else None,
    )
    if hook := turn.agent._hooks.before_request:
        request = await _rewritten(turn, hook, request)
    if not only_reads(model):
        request = _editable(request)

    # No request follows an abort, and a model that never waits does not hog the thread.
    due = (turn.progress.steps + 1) % _STEPS_PER_YIELD == 0
    await (checkpoint() if due else checkpoint_if_cancelled())
    if turn.progress.unheard:
        return None  # one came while the request was being built, so the loop builds it anew
    if meters and not reserve_request(meters, model):
        turn.stopping = "budget"
        return None

    stream = RequestTracker(
        job,
        model,
        partial(reserve_request, meters) if meters else None,
        muted=turn.is_checked,
        offline_error=job.cell.root.service(Overrides).refusal(persona.name, persona.kind),
    )
    work = _respond(turn, request, stream)
    return await (work if turn.spans is None else turn.spans.request(work, request, stream))


async def _respond(
    turn: ActiveTurn, request: ModelRequest, stream: RequestTracker
) -> Failure | None:
    try:
        with strays_as_errors:
            reply = await stream.model.respond(request, stream)
    except BaseException:
        turn.partial = stream.partial_message()
        raise
    finally:
        usage = stream.end_attempt()
        if turn.meters:
            release_requests(turn.meters, usage.requests)
        turn.job.spend(usage)
    return _take_reply(turn, reply, stream, usage)


async def _rewritten(
    turn: ActiveTurn, hook: Callable[..., object], request: ModelRequest
) -> ModelRequest:
    changed = await call_back(hook, turn.context, _editable(request))
    return expect("before_request", changed, ModelRequest) or request


def _editable(request: ModelRequest) -> ModelRequest:
    """The request for user code, which could edit a call's arguments in place."""
    if type(request.messages) is not Snapshot:
        return request  # a hook has made it, out of copies
    return replace(request, messages=Draft(request.messages))


def _options(turn: ActiveTurn, options: ModelOptions) -> ModelOptions:
    if turn.send.options is not None:
        options = overlay(options, turn.send.options)
    if turn.progress.steps and options.tool_choice not in (None, "auto", "none"):
        return attrs.evolve(options, tool_choice=None)  # or the model could never answer
    return options


def _take_reply(
    turn: ActiveTurn, reply: ModelOutcome, stream: RequestTracker, usage: Usage
) -> Failure | None:
    job = turn.job
    if isinstance(reply, ModelResponse):
        message = admit(reply, f"{job.id}.{turn.progress.steps + 1}")
        if recovery := turn.conversation.recovery:
            omissions.after_success(turn, recovery)
        if not stream.has_shown and (text := message.text):
            stream.text(text)
        turn.offer_step(records.Stepped(message, reply.finish, stream.context_tokens), usage)
        return None
    if isinstance(reply, ModelFailure):
        return replace(reply, usage=usage)
    if isinstance(reply, RefusalFailure):
        # Its text may be the start of an answer, which no hook has seen.
        return replace(reply, text=None) if turn.is_checked else reply
    raise TypeError(f"A model must return a ModelResponse, not {type(reply).__name__}.")
