import functools

import pytest
import trio
from click.testing import CliRunner
from trio.testing import MockClock

from retinue.cli import main
from retinue.testing import ScriptedModel, override


@pytest.fixture
def retinue(monkeypatch):
    """Run the command under the virtual clock. With `script`, `--model` names a scripted model."""
    clock = MockClock(autojump_threshold=0)
    monkeypatch.setattr(trio, "run", functools.partial(trio.run, clock=clock))

    def run(*arguments, script=None, color=False, **runner):
        if script is not None:
            arguments += ("--model", "chat:any")
        with override(None if script is None else ScriptedModel(script)):
            return CliRunner(**runner).invoke(main, arguments, color=color, catch_exceptions=False)

    return run
