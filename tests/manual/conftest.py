import os
import shutil
import sys
import sysconfig

import pytest

from tests.manual.kit import ANSWER, block
from tests.models.protocols import anthropic, chat
from tests.support.needs import missing
from tests.support.server import serve


@pytest.fixture
def needs():
    def needs(*programs):
        for program in programs:
            if not shutil.which(program):
                missing(f"needs {program}")

    return needs


@pytest.fixture
def folder(tmp_path, monkeypatch, needs):
    """A reader's folder, with the README's team file and the command on the path."""
    if sys.platform == "win32":
        pytest.skip("needs a POSIX shell")
    needs("bash")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    (tmp_path / "team.yaml").write_text(block("README.md", "yaml"))
    return tmp_path


@pytest.fixture
async def provider(monkeypatch):
    """A local server in the place of Anthropic and Ollama. Its `replies` go before `ANSWER`."""

    def reply(request):
        protocol = anthropic if request.path == "/v1/messages" else chat
        return server.replies.pop(0) if server.replies else protocol.says(ANSWER)

    async with serve(reply) as server:
        server.replies = []
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("OLLAMA_HOST", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-for-tests")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
