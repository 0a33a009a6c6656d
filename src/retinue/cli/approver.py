"""Asking the person at the terminal whether a tool call may run."""

import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import attrs
import trio
from click import style

from retinue import Supervisor
from retinue.cli.stdin import is_typed
from retinue.cli.terminal import as_text, say
from retinue.messages.approvals import ApprovalRequest, Decision, Deny
from retinue.messages.text import to_json

_CHOICES = "[y]es, [n]o, [a]lways, or say what to do instead"


class TerminalApprover:
    """An `approve` hook. It asks one question at a time, and denies if there is no terminal.

    A live display sets `pause` to a context manager that takes it off the screen.
    """

    def __init__(self, yes: bool) -> None:
        self.pause: Callable[[], AbstractContextManager[object]] = nullcontext
        self._yes = yes
        self._always: set[str] = set()
        self._reported: set[str] = set()
        self._one_at_a_time = trio.Lock()

    async def __call__(self, request: ApprovalRequest) -> Decision:
        if self._yes:
            return True
        if not sys.stderr.isatty():
            return self._deny_unasked(request.tool)
        async with self._one_at_a_time:
            if request.tool in self._always:
                return True
            with self.pause():
                return await self._ask(request)

    def _deny_unasked(self, tool: str) -> Deny:
        if tool not in self._reported:
            self._reported.add(tool)
            advice = "it needs approval, and there is no terminal to ask at. --yes allows it."
            say(f"Denied {as_text(tool)}: {advice}", err=True)
        return Deny("it needs approval, and nobody is there to give it.")

    async def _ask(self, request: ApprovalRequest) -> Decision:
        for line in _describe(request):
            say(line, err=True)
        question = style(f"Allow {as_text(request.tool)}?", bold=True)
        answer = await _read_answer(f"{question} {_CHOICES}: ")
        match answer.lower():
            case "y" | "yes":
                return True
            case "a" | "always":
                self._always.add(request.tool)
                return True
            case "" | "n" | "no":
                return Deny("the user said no.")
        return Deny(f"the user said: {answer}")


def _describe(request: ApprovalRequest) -> list[str]:
    """Who asks, and every character of the arguments. No value can pass for a line of ours."""
    who, tool = as_text(" > ".join(request.path)), as_text(request.tool)
    lines = ["", f"{style(who, bold=True)} wants to call {style(tool, fg='yellow', bold=True)}"]
    for name, value in request.arguments.items():
        label = "  " + style(f"{as_text(name)}:", fg="cyan")
        if isinstance(value, str) and "\n" in value:
            lines += [label, *(f"    | {as_text(line)}" for line in value.split("\n"))]
        else:
            lines.append(f"{label} {as_text(value if _is_plain(value) else to_json(value))}")
    return lines


def _is_plain(value: object) -> bool:
    """Whether it reads the same without quotes."""
    return isinstance(value, str) and value.isprintable() and value == value.strip() != ""


async def _read_answer(question: str) -> str:
    """A line that is typed after the question appears, and never one that is piped in."""
    if sys.platform == "win32":
        say(question, err=True, end="")
        return (await trio.to_thread.run_sync(_read_console, abandon_on_cancel=True)).strip()

    import termios

    with _terminal() as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)
        say(question, err=True, end="")
        typed = b""
        try:
            await trio.lowlevel.wait_readable(terminal)  # so that a cancel leaves no reader behind
            typed = os.read(terminal, 4096)
        finally:
            say("" if typed.endswith(b"\n") else "\n", err=True)
    return os.fsdecode(typed).strip()


def _read_console() -> str:
    with open("CONIN$", encoding="utf-8") as console:
        return console.readline()


@contextmanager
def _terminal() -> Iterator[int]:
    """When stdin is a pipe, the terminal is read through stderr, or else opened anew."""
    import fcntl

    number = (sys.stdin if is_typed() else sys.stderr).fileno()
    if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
        yield number
    else:  # as after `2>/dev/tty`
        with open(os.ttyname(number), "rb", buffering=0) as terminal:
            yield terminal.fileno()


# FOLD: Answering the approvals that wait in a store, whichever process is running their turns.

_POLL_SECONDS = 1.0


@attrs.define
class Deferred:
    _supervisor: Supervisor
    _is_ours: Callable[[ApprovalRequest], bool]
    _ask: Callable[[ApprovalRequest], Awaitable[Decision]]
    _nudged: trio.Event = attrs.field(factory=trio.Event, init=False)

    def nudge(self) -> None:
        """Look now. It is only a hint: an earlier turn, left by a crash, may be the one to ask."""
        self._nudged.set()

    async def answer_all(self) -> None:
        """Until cancelled."""
        while True:
            self._nudged = trio.Event()
            if waiting := await self._waiting():
                await self._answer(waiting[0])
            else:
                with trio.move_on_after(_POLL_SECONDS):
                    await self._nudged.wait()

    async def _answer(self, request: ApprovalRequest) -> None:
        async def until_withdrawn() -> None:
            await trio.sleep(_POLL_SECONDS)
            while request in await self._waiting():
                await trio.sleep(_POLL_SECONDS)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(until_withdrawn)
            await self._supervisor.decide(request.id, await self._ask(request))
            nursery.cancel_scope.cancel()

    async def _waiting(self) -> list[ApprovalRequest]:
        return list(filter(self._is_ours, await self._supervisor.approvals()))
