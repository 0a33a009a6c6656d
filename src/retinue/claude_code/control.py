"""Control requests: ours to the program, and the answers to its own."""

import itertools

import trio

from retinue.agents.approvals import ask_approval
from retinue.agents.calls import run_call
from retinue.agents.fatal import FatalCall
from retinue.agents.reports import error_text
from retinue.agents.turn import ActiveTurn
from retinue.claude_code import tool_server
from retinue.claude_code.frames import Frame, child, text
from retinue.claude_code.transcript import Transcript
from retinue.errors import ToolFatalError, leaves, text_of
from retinue.messages.approvals import Deny
from retinue.messages.parts import ToolCall
from retinue.tools.registry import Toolset

_serials = itertools.count(1)


def request_frame(subtype: str, **fields: object) -> Frame:
    request = {"subtype": subtype, **fields}
    return {"type": "control_request", "request_id": f"req_{next(_serials)}", "request": request}


class Answerer:
    """Answers what the program asks during one run."""

    def __init__(self, turn: ActiveTurn, toolset: Toolset, transcript: Transcript) -> None:
        self._turn = turn
        self._toolset = toolset
        self._transcript = transcript
        self._slots = trio.Semaphore(turn.agent._limits.max_parallel_tools)
        self._strays = itertools.count(1)
        self.running = 0
        """How many calls of Python tools are under way."""

    async def answer(self, frame: Frame) -> Frame:
        request = child(frame, "request")
        subtype, message = text(request, "subtype"), child(request, "message")
        outcome: Frame = {"subtype": "success"}
        if subtype == "can_use_tool":
            outcome["response"] = await self._permit(request)
        elif subtype != "mcp_message":
            outcome = {"subtype": "error", "error": f"Retinue does not answer {subtype!r}."}
        elif message.get("method") == "tools/call":
            outcome["response"] = await self._call(message)
        else:
            outcome["response"] = tool_server.answer(message, self._toolset)
        response = {"request_id": frame.get("request_id"), **outcome}
        return {"type": "control_response", "response": response}

    async def _permit(self, request: Frame) -> Frame:
        name, arguments = text(request, "tool_name"), child(request, "input")
        allow = {"behavior": "allow", "updatedInput": arguments}
        if name.startswith(tool_server.PREFIX):
            return allow  # it is vetted when it is called
        if self._turn.stopping:
            return {"behavior": "deny", "message": "The budget is spent."}
        known = self._transcript.calls.get(text(request, "tool_use_id"))
        try:
            decision = await ask_approval(self._turn, self._as_call(known, name, arguments))
        except Exception as error:
            for leaf in leaves(error):
                if isinstance(leaf, ToolFatalError):
                    raise FatalCall(leaf, name) from None
            decision = Deny(error_text(error))
        if decision is True:
            return allow
        reason = text_of(decision.reason)
        said = f"The call was denied: {reason}" if reason else "The call was denied."
        return {"behavior": "deny", "message": said}

    async def _call(self, message: Frame) -> Frame:
        params = child(message, "params")
        wire_id = text(child(params, "_meta"), "claudecode/toolUseId")
        known = self._transcript.calls.pop(wire_id, None)
        call = self._as_call(known, text(params, "name"), child(params, "arguments"))
        self.running += 1
        try:
            async with self._slots:
                result = await run_call(self._turn, self._toolset, call)
        finally:
            self.running -= 1
        return tool_server.answer_call(message, result)

    def _as_call(self, known: ToolCall | None, name: str, arguments: Frame) -> ToolCall:
        """The calls of the program's own subagents are in no step, so they get their ids here."""
        if known is not None:
            return ToolCall(known.id, name, arguments, known.wire_id)
        step_id = f"{self._turn.job.id}.{self._turn.progress.steps}"
        return ToolCall(f"{step_id}.0.{next(self._strays)}", name, arguments)
