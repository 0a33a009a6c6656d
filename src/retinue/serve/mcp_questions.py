"""How `ask_user` reaches the person behind an MCP client: as an elicitation, in either era.

Before 2026 a server asks while the call is open. Since then it ends the call with the question,
and the client calls again with the answer and the state that it was given.
"""

from contextlib import suppress
from typing import Any

from mcp import MCPError, types
from mcp.server.context import ServerRequestContext

from retinue.agents.later import user_question
from retinue.errors import RetinueError
from retinue.messages.text import clean
from retinue.messages.tools import WaitingCall
from retinue.serve.operations import Request


def can_ask(context: ServerRequestContext[Any], call: WaitingCall) -> bool:
    """Whether the call is a question, and the client can show a form."""
    declared = context.session.client_capabilities
    modes = declared.elicitation if declared else None
    # A client that names no mode is from before there were any, and has forms.
    has_forms = modes is not None and (modes.form is not None or modes.url is None)
    return has_forms and user_question(call) is not None


async def next_form(
    request: Request, call: WaitingCall, reply: object
) -> types.ElicitRequestFormParams | None:
    """Give the call the client's `reply`, if it is one. If the call still waits, ask again."""
    cause = ""
    if isinstance(reply, types.ElicitResult):
        try:
            if reply.action == "accept":
                await request.resolve(call.call_id, (reply.content or {}).get("answer"))
            else:
                await request.resolve(call.call_id, error="The user chose not to answer.")
        except RetinueError as error:
            if error.code != "INVALID_RESULT":
                raise
            cause = f"\n\n{error.message}"
    if not (question := user_question(call)) or not await request.resolvable([call.call_id]):
        return None
    # An `enum` would keep the person from answering in their own words.
    choices = "".join(f"\n- {each}" for each in question.choices)
    answer = {"answer": {"type": "string", "title": "Answer"}}
    return types.ElicitRequestFormParams(
        message=clean(f"{question.text}{choices}{cause}"),
        requested_schema={"type": "object", "properties": answer, "required": ["answer"]},
    )


async def ask_in_call(
    request: Request, context: ServerRequestContext[Any], call: WaitingCall
) -> None:
    """Ask a client from before 2026. If that fails, the call waits as it would with no client."""
    reply = None
    with suppress(MCPError, RetinueError, ValueError):  # The last is for a reply of the wrong form.
        while form := await next_form(request, call, reply):
            asked = form.message, form.requested_schema
            reply = await context.session.elicit_form(*asked, context.request_id)
