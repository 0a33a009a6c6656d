import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from tests.serve.kit import BEARER
from tests.support.needs import missing, path_from

TABS = itertools.count()


@pytest.fixture(scope="module")
def node():
    modules = path_from("RETINUE_AG_UI_MODULES", "a node_modules with @ag-ui/client")
    if shutil.which("node") is None:
        missing("needs node")
    with subprocess.Popen(
        ["node", Path(__file__).with_name("front_end.cjs")],
        env=os.environ | {"NODE_PATH": modules},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        yield process
        process.kill()


@pytest.fixture
def new_tab(node, client):
    """Makes front ends. A run fails the test if the client finds fault with any of its events."""

    def new_tab(kind="lead", thread="t"):
        url = str(client.base_url.join(f"/ag-ui/{kind}"))
        tab = {"tab": next(TABS), "url": url, "headers": BEARER, "threadId": thread}
        ids = (f"{tab['tab']}-{n}" for n in itertools.count())

        async def run(content=None, *, stop_at=None, **parameters):
            say = content and {"id": next(ids), "content": content}
            command = tab | {"say": say, "stopAt": stop_at, "parameters": parameters}
            print(json.dumps(command), file=node.stdin, flush=True)
            with trio.fail_after(60):
                line = await trio.to_thread.run_sync(node.stdout.readline, abandon_on_cancel=True)
            seen = SimpleNamespace(**json.loads(line))
            assert (seen.error, seen.warnings) == (None, [])
            seen.last = seen.events[-1]
            seen.of = lambda type: [event for event in seen.events if event["type"] == type]
            seen.said = [
                (message["role"], message["content"])
                for message in seen.messages
                if message.get("content") and "subagentRunId" not in message
            ]
            return seen

        return run

    return new_tab
