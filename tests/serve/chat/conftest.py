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


@pytest.fixture(scope="session")
def node():
    """Gives one JSON command to `browser.cjs`, and returns its answer."""
    modules = path_from("RETINUE_AG_UI_MODULES", "a node_modules with the chat clients")
    if shutil.which("node") is None:
        missing("needs node")
    with subprocess.Popen(
        ["node", Path(__file__).with_name("browser.cjs")],
        env=os.environ | {"NODE_PATH": modules},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
    ) as process:

        async def command(**fields):
            print(json.dumps(fields), file=process.stdin, flush=True)
            with trio.fail_after(60):
                line = await trio.to_thread.run_sync(
                    process.stdout.readline, abandon_on_cancel=True
                )
            return SimpleNamespace(**json.loads(line))

        yield command
        process.kill()


@pytest.fixture
def open_page(node, client):
    """Opens a React page. It runs the code that it is given, and returns its state once `until`."""

    async def open_page(page, *, server=client, thread="t", headers=BEARER, **options):
        tab = next(TABS)
        path = "/ai-sdk/lead" if page == "useChat" else "/ag-ui/lead"
        options |= {"url": str(server.base_url.join(path)), "headers": headers, "id": thread}

        async def do(code="", until="true"):
            seen = await node(tab=tab, page=page, options=options, code=code, until=until)
            assert (seen.failure, seen.warnings) == (None, [])
            return seen

        await do()
        return do

    return open_page


@pytest.fixture
def new_tab(node, client):
    """Makes front ends. A run fails the test if the client finds fault with any of its events."""

    def new_tab(kind="lead", thread="t"):
        url = str(client.base_url.join(f"/ag-ui/{kind}"))
        tab = {"tab": next(TABS), "url": url, "headers": BEARER, "threadId": thread}
        ids = (f"{tab['tab']}-{n}" for n in itertools.count())

        async def run(content=None, *, code=None, stop_at=None, **parameters):
            say = content and {"id": next(ids), "content": content}
            seen = await node(**tab, code=code, say=say, stopAt=stop_at, parameters=parameters)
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
