"""Finds the turn that a run is about, or starts it."""

from typing import Any

import trio

from retinue.actors.handle import Handle
from retinue.durable.names import readable
from retinue.errors import RetinueError
from retinue.messages.approvals import ApprovalRequest
from retinue.serve import sse
from retinue.serve.ag_ui import wire
from retinue.serve.ag_ui.inputs import RunAgentInput, RunMessage
from retinue.serve.ag_ui.run import Run
from retinue.serve.ag_ui.thread import Thread
from retinue.serve.operations import FULL_INBOX, UNKNOWN_KIND, Call, Operation
from retinue.serve.refusals import bad_request, checking
from retinue.supervisor import Supervisor


async def ag_ui(call: Call) -> Run:
    """Run a turn by the AG-UI protocol, 1.0. The thread's id is the conversation's."""
    s, kind, body = call.supervisor, call.kind(), await call.body(RunAgentInput)
    thread = Thread(s.address(kind, body.thread_id), body.messages)
    question, handle = body.question(), None
    if question is not None and not question.id.startswith(wire.STORED):
        if body.is_asking():
            handle = await _ask(s, thread, body, question)
        else:
            handle = await _earlier(s, thread.handle_id(question))
    return Run(s, body, thread, handle)


async def _ask(
    s: Supervisor, thread: Thread, body: RunAgentInput, question: RunMessage
) -> Handle[Any]:
    prompt, name = body.prompt(question), readable(thread.address._agent)
    waiting = [request for request in await s.approvals() if name in request.path]
    if waiting and not any(each.id.startswith(thread.handle_id(question)) for each in waiting):
        raise _blocked(waiting)
    with checking("body"):
        handle = thread.address.send(prompt, key=thread.key(question), context=body.turn_context())
    try:
        await handle.accepted()
    except trio.Cancelled:
        handle.cancel("its client left")
        raise
    return handle


def _blocked(waiting: list[ApprovalRequest]) -> RetinueError:
    """A new message would queue behind a request that its user may not have seen."""
    for request in waiting:
        if request.approver == "user":
            return bad_request(
                "resume",
                f"The thread waits for the approval {request.id!r}. Answer it in `resume` first. "
                "A run with no messages shows it again.",
            )
    return bad_request(
        "messages",
        f"The thread waits for an operator to decide a call of {waiting[0].tool}. Send the "
        "message after that. A run with no messages follows the turn until then.",
    )


async def _earlier(s: Supervisor, id: str) -> Handle[Any] | None:
    try:
        return await s.handle(id)
    except RetinueError as error:
        if error.code != "NOT_FOUND":
            raise
    return None


OPERATIONS = [
    Operation(
        "POST",
        "/ag-ui/{kind}",
        ag_ui,
        body=RunAgentInput,
        reply=dict[str, Any],
        media_type=sse.MEDIA_TYPE,
        refusals=UNKNOWN_KIND | FULL_INBOX | {409: "The message's id was used with other content."},
    )
]
