"""How every command ends: with an exit status, and with a traceback only if one was asked for."""

import enum
import logging
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import NoReturn

import click

from retinue.cli.terminal import as_text, note, say
from retinue.errors import RetinueError, leaves, text_of
from retinue.messages.decoding import guesses

_DEBUGGING = ContextVar("retinue.debugging", default=False)  # click's context stays in its thread
_SILENCE = logging.NullHandler()
_BAD_INPUT = {"INVALID_OPTIONS", "INVALID_DEFINITION", "INSTRUCT_VARIABLE_ERROR"}


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    STOPPED_EARLY = 3
    INTERRUPTED = 130


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(as_text(record.getMessage()))


_NOTES = _Notes()


def _note_debug(context: click.Context, _: click.Parameter, given: bool) -> None:
    if given:
        token = _DEBUGGING.set(True)
        context.call_on_close(lambda: _DEBUGGING.reset(token))


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_note_debug, help="Show tracebacks."
)


def call_and_exit(work: Callable[[], Exit]) -> NoReturn:
    """Do a command's work, and exit with its status or with that of its error."""
    if not _DEBUGGING.get():
        # With no handler at all, logging would print each crash's traceback.
        logging.getLogger("retinue").addHandler(_SILENCE)
    guesses.addHandler(_NOTES)
    try:
        status = work()
    except (Exception, KeyboardInterrupt, BaseExceptionGroup) as error:
        if isinstance(cause := leaves(error)[0], BrokenPipeError):
            raise cause from None  # click ends quietly
        status = report(error)
    finally:
        guesses.removeHandler(_NOTES)
    click.get_current_context().exit(status)


def report(error: BaseException) -> Exit:
    """Say what went wrong, and return the status that goes with it."""
    status, message = _explain(leaves(error)[0])
    details = "".join(traceback.format_exception(error)) if _DEBUGGING.get() else ""
    for line in (details + message).splitlines():
        say(as_text(line), err=True)
    return status


def _explain(error: BaseException) -> tuple[Exit, str]:
    if isinstance(error, KeyboardInterrupt):
        return Exit.INTERRUPTED, "Interrupted."
    if isinstance(error, RetinueError):
        status = Exit.BAD_INPUT if error.code in _BAD_INPUT else Exit.FAILED
        return status, f"Error: {text_of(error)}"
    return Exit.FAILED, f"Error: {type(error).__name__}: {text_of(error)} (--debug shows where)"
