"""The manual's shell and JavaScript examples run as written, but for their hosts and ports."""

import json
import os
import re
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from retinue import Supervisor
from tests.manual.kit import ANSWER, ROOT, block, blocks, first_line, output_of, started, text_of
from tests.models.protocols import anthropic
from tests.support.needs import path_from
from tests.support.server import sse
from tests.support.valkey import Valkey

pytestmark = pytest.mark.usefixtures("folder")


def test_no_other_page_has_such_examples():
    """Commands that run the project's own tests or benchmarks are no examples."""
    pages = ["README.md", *(path.name for path in (ROOT / "docs").glob("*.md"))]
    found = {
        page
        for page in pages
        for language, code in re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", text_of(page))
        if language not in ("py", "python", "text") and not re.search(r"-m (py)?test", code)
    }
    here = {"README.md", "team-files.md", "command.md", "serving.md", "chat.md"}
    here |= {"postgres.md", "operations.md"}
    assert found == here | {"tutorial.md", "batch.md"}  # see test_tutorial.py and tests/cli/batch


@pytest.mark.parametrize("page", ["README.md", "team-files.md"])
async def test_a_team_file_answers(page, provider):
    Path("team.yaml").write_text(blocks(page, "yaml")[0])
    assert await output_of(block(page, "sh", "retinue run")) == f"{ANSWER}\n"


async def test_run_takes_a_prompt_a_pipe_and_a_file(provider):
    Path("invoice.pdf").write_bytes(b"%PDF-1.4\n")
    git = "git() { echo '+ a new line'; }\n"
    plain, as_json = (await output_of(git + block("command.md", "sh", "git diff"))).splitlines()
    assert plain == json.loads(as_json)["response"] == Path("review.md").read_text().strip()
    _, piped, attached = (json.dumps(each.json["messages"]) for each in provider.requests)
    assert "+ a new line" in piped
    assert "application/pdf" in attached


async def test_chat_keeps_a_conversation(provider):
    for line in block("command.md", "sh", "retinue chat").splitlines():
        assert ANSWER in await output_of(f"echo Hello | {line}")
    async with Supervisor(store="sqlite:///chats.db") as s:
        history = await s.address("lead", "taxes").history()
    assert [message.text for message in history] == ["Hello", ANSWER]


async def test_the_demo_runs_on_its_script_and_on_a_model(provider):
    await output_of(block("command.md", "sh", "retinue demo"))
    assert {request.json["model"] for request in provider.requests} == {"qwen3"}


async def test_a_store_is_copied():
    async with Supervisor(store="sqlite:///agents.db") as s:
        await s.address("support", "ana").send("Hello.").accepted()
    said = await output_of(block("command.md", "sh", "retinue store copy"))
    assert said == "Copied and checked 1 conversation.\n"


async def test_an_operator_sends_lists_and_reads_a_budget():
    async with Supervisor(store="sqlite:///agents.db") as s:
        said = await output_of(block("command.md", "sh", "retinue spent"))
        id, spent = said.splitlines()
        assert (await s.handle(id)).state == "queued"
    assert "Nothing is counted" in spent


async def test_a_workflow_is_sent_signalled_run_and_listed():
    Path("shop.py").write_text(block("command.md", "python"))
    async with Supervisor(store="sqlite:///agents.db") as s:
        said = await output_of(block("command.md", "sh", "retinue signal"))
        assert len(await s.address("refund", "order-7").turns()) == 1
    assert "\nRefunded order 7.\n" in said and said.count(" done ") == 2


async def test_a_worker_answers_through_a_server_with_the_manuals_settings(provider):
    settings = [f"--{line}".split() for line in block("operations.md", "ini").splitlines()]
    with Valkey("valkey", *(word for setting in settings for word in setting)) as server:
        script = block("command.md", "sh", "retinue worker")
        script = script.replace("localhost:6379", f"127.0.0.1:{server.port}")
        assert server.url in script
        async with started(script), Supervisor(store=server.url) as s:
            assert (await s.address("lead", "1").ask("Hello")).response == ANSWER


async def test_the_agents_that_have_work_are_listed(needs):
    needs("sqlite3")
    with Valkey("valkey") as server:
        for store in ["sqlite:///agents.db", server.url]:
            async with Supervisor(store=store) as s:
                await s.address("support", "customer-42").send("Hello").accepted()
        client = Path(os.environ["RETINUE_VALKEY_SERVER"]).with_name("valkey-cli")
        alias = f"valkey-cli() {{ '{client}' -h 127.0.0.1 -p {server.port} \"$@\"; }}\n"
        output = await output_of(alias + block("operations.md", "sh"))
    assert output.splitlines().count("support/customer-42") == 2


async def test_postgres_roles_send_and_a_backup_restores(
    safe_postgres, safe_postgres_url, monkeypatch
):
    admin, query = safe_postgres_url, safe_postgres.query
    query(admin, block("postgres.md", "sql", "CREATE ROLE"))
    query(admin, "ALTER ROLE agents PASSWORD 'one'; CREATE ROLE shop LOGIN PASSWORD 'two'")
    store, shop = (re.sub("//.*@", f"//{login}@", admin) for login in ("agents:one", "shop:two"))
    monkeypatch.setenv("DATABASE_URL", admin)
    monkeypatch.setenv("PATH", os.environ["RETINUE_POSTGRES_BIN"], prepend=os.pathsep)
    async with Supervisor(store=store) as s:
        await s.address("support", "ana").send("Hello").accepted()
    query(admin, block("postgres.md", "sql", "GRANT"))
    [id] = query(shop, "SELECT retinue.send('support', 'bob', 'Hello')")
    await output_of(block("postgres.md", "sh", "pg_dump"))
    async with Supervisor(store=store) as s:
        await s.address("support", "bob").delete()
    listed = await output_of(block("postgres.md", "sh", "pg_restore"))
    assert sorted(listed.split()) == ["support/ana", "support/bob"]
    query(shop, "SELECT retinue.send('support', 'bob', 'Again')")
    async with Supervisor(store=store) as s:
        first, _ = await s.address("support", "bob").turns()
        assert first.id == id


@asynccontextmanager
async def serving(page):
    """Start the page's server on a free port. Gives a function that aims a client's code at it."""
    script = block(page, "sh", "retinue serve")
    free_port = 'retinue() { echo "$RETINUE_TOKEN" >token; command retinue "$@" --port 0; }\n'
    async with started(f"{free_port}{script}wait", stdout=subprocess.PIPE) as process:
        url = (await first_line(process.stdout)).rstrip("/")

        def aimed(code):
            assert "http://127.0.0.1:8000" in code
            return code.replace("http://127.0.0.1:8000", url)

        yield aimed


async def test_curl_sends_follows_and_reads(provider, needs):
    needs("curl", "openssl")
    async with serving("serving.md") as aimed:
        script = aimed(block("serving.md", "sh", "curl"))
        *events, status = (await output_of(f"RETINUE_TOKEN=$(<token)\n{script}")).splitlines()
    assert '"type":"turn_ended"' in "".join(events)
    assert json.loads(status)["result"]["response"] == ANSWER


async def test_the_ag_ui_client_approves_a_call_and_prints_the_answer(provider, needs):
    needs("node", "openssl")
    modules = path_from("RETINUE_AG_UI_MODULES", "a node_modules with @ag-ui/client")
    Path("node_modules").symlink_to(modules)
    Path("team.yaml").write_text(block("chat.md", "yaml"))
    write = anthropic.block(
        0,
        {"type": "tool_use", "id": "toolu_1", "name": "write_file"},
        {"type": "input_json_delta", "partial_json": '{"path": "refund", "content": "7"}'},
    )
    provider.replies.append(sse(anthropic.START, *write, *anthropic.ending("tool_use")))
    async with serving("chat.md") as aimed:
        Path("client.mjs").write_text(aimed(block("chat.md", "js")))
        assert await output_of("RETINUE_TOKEN=$(<token) node client.mjs") == f"{ANSWER}\n"
    assert Path("refund").read_text() == "7"
