"""llama.cpp's server with SmolLM2-135M: a real model behind someone else's protocol code."""

import socket
import subprocess
import time
from pathlib import Path

import httpx2
import pytest

from tests.support.needs import path_from


@pytest.fixture(scope="session")
def llama_url(tmp_path_factory):
    program = path_from("RETINUE_LLAMA_SERVER", "llama.cpp's llama-server")
    weights = path_from("RETINUE_LLAMA_MODEL", "SmolLM2-135M-Instruct as a GGUF file")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # The model's own template drops tools.
    template = Path(__file__).with_name("tools.jinja")
    command = [program, "-m", weights, "--host", "127.0.0.1", "--port", str(port), "-c", "4096"]
    command += ["-t", "1", "--jinja", "--chat-template-file", template]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("wb") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            while not is_ready(url):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


def is_ready(url):
    try:
        return httpx2.get(f"{url}/health", trust_env=False).is_success
    except httpx2.TransportError:
        return False
