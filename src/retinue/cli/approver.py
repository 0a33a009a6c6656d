"""Asking the person at the terminal whether a tool call may run."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import attrs
import trio
from click import style

from retinue import Supervisor
from retinue.cli.stdin import is_typed
from retinue.cli.terminal import as_text, say
from retinue.messages.text import to_json
from retinue.messages.tools import ApprovalRequest, Decision, Deny

_CHOICES = "[y]es, [n]o, [a]lways, or say what to do instead"
_POLL_SECONDS = 1.0


class TerminalApprover:
    """An `approve` hook. It asks one question at a time, and denies if there is no terminal.

    `label` gives the name to show for each agent in a request's path. `pause` may be set to a
    context manager that takes a display off the screen for the length of a question.
    """

    def __init__(self, yes: bool, label: Callable[[str], str] = str) -> None:
        self.pause: Callable[[], AbstractContextManager[object]] = nullcontext
        self._yes = yes
        self._label = label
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
        for line in _describe(request, " > ".join(map(self._label, request.path))):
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


@attrs.define
class DeferredApprovals:
    """Asks about the requests that wait in a store, whichever process is running their turns."""

    _supervisor: Supervisor
    _approver: TerminalApprover
    _is_ours: Callable[[ApprovalRequest], bool]
    _woken: trio.Event = attrs.field(factory=trio.Event, init=False)

    def poll_now(self) -> None:
        """Polling goes on without this, since a turn that a crash left may ask unannounced."""
        self._woken.set()

    async def answer_forever(self) -> None:
        while True:
            self._woken = trio.Event()
            if waiting := await self._waiting():
                await self._answer(waiting[0])
            else:
                with trio.move_on_after(_POLL_SECONDS):
                    await self._woken.wait()

    async def _answer(self, request: ApprovalRequest) -> None:
        """Drop the question if the request is withdrawn, or someone else decides it."""

        async def cancel_once_gone() -> None:
            await trio.sleep(_POLL_SECONDS)
            while request in await self._waiting():
                await trio.sleep(_POLL_SECONDS)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_once_gone)
            await self._supervisor.decide(request.id, await self._approver(request))
            nursery.cancel_scope.cancel()

    async def _waiting(self) -> list[ApprovalRequest]:
        return list(filter(self._is_ours, await self._supervisor.approvals()))


def _describe(request: ApprovalRequest, asker: str) -> list[str]:
    """Lines that show every character of the arguments. No value can pass for a line of ours."""
    who, tool = as_text(asker), as_text(request.tool)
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
    """Read a line that is typed after the question appears, and never one that is piped in."""
    if sys.platform == "win32":
        say(question, err=True, end="")
        return (await trio.to_thread.run_sync(_read_console, abandon_on_cancel=True)).strip()

    import termios

    with _terminal() as terminal:
        termios.tcflush(terminal, termios.TCIFLUSH)
        say(question, err=True, end="")
        typed = b""
        try:
            # A thread that was blocked in the read would outlive a cancel, and take a later line.
            await trio.lowlevel.wait_readable(terminal)
            typed = os.read(terminal, 4096)
        finally:
            say("" if typed.endswith(b"\n") else "\n", err=True)
    return os.fsdecode(typed).strip()


def _read_console() -> str:
    with open("CONIN$", encoding="utf-8") as console:
        return console.readline()


@contextmanager
def _terminal() -> Iterator[int]:
    """A descriptor that reads the terminal. If stdin is a pipe, that is found through stderr."""
    import fcntl

    number = (sys.stdin if is_typed() else sys.stderr).fileno()
    if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
        yield number
    else:  # It is open for writing only, as after `2>/dev/tty`.
        with open(os.ttyname(number), "rb", buffering=0) as terminal:
            yield terminal.fileno()
