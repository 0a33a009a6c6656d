"""The document is checked by schemathesis, and by jsonschema for what chance would not reach."""

import subprocess
import sys

import jsonschema
import trio

from tests.serve.kit import TOKEN, follow, send, settled, until

CONFIG = """
[parameters]
"path.kind" = "echo"

[[operations]]
include-path-regex = "^/handles/"
parameters = { "path.id" = "HANDLE" }

# The document does not say that `output` must be a JSON Schema, or what a chat's messages may hold.
[[operations]]
include-name = ["POST /agents/{kind}/{id}/messages", "POST /ag-ui/{kind}", "POST /ai-sdk/{kind}"]
checks.positive_data_acceptance.expected-statuses = ["2xx", "400", "404", "409"]

# Nor does it say what makes a cursor or a history valid.
[[operations]]
include-name = ["GET /conversations", "POST /agents/{kind}/{id}/reset"]
checks.positive_data_acceptance.expected-statuses = ["2xx", "400", "409"]
generation.max-examples = 5

# Nor which fields and filters go together.
[[operations]]
include-path-regex = "^/(approvals|waiting)"
checks.positive_data_acceptance.expected-statuses = ["2xx", "400", "404"]
generation.max-examples = 5

# To cover each field of each kind of part would take as long as all the rest.
[[operations]]
include-name = "POST /agents/{kind}/{id}/reset"
phases.coverage.enabled = false
"""


async def test_schemathesis_finds_no_fault(team, tmp_path):
    await settled(team, handle := await send(team, "Hi"))
    (tmp_path / "schemathesis.toml").write_text(CONFIG.replace("HANDLE", handle.split("/")[-1]))
    arguments = [
        *(sys.executable, "-m", "schemathesis.cli", "run", str(team.base_url.join("openapi.json"))),
        *("--header", f"Authorization: Bearer {TOKEN}", "--checks", "all", "--no-color"),
        *("--max-examples", "15", "--seed", "1", "--phases", "coverage,fuzzing"),
    ]
    ran = await trio.run_process(
        arguments, cwd=tmp_path, capture_stdout=True, stderr=subprocess.STDOUT, check=False
    )
    assert ran.returncode == 0, ran.stdout.decode()


async def test_real_turns_fit_the_document(team):
    document = (await team.get("/openapi.json")).json()

    def schema_of(path):
        [content] = document["paths"][path]["get"]["responses"]["200"]["content"].values()
        return content["schema"]

    def check(data, schema):
        jsonschema.Draft202012Validator({**document, **schema}).validate(data)

    await until(team, paying := await send(team, "pay", to="echo/2"), "approval_requested")
    await until(team, signing := await send(team, "sign", to="echo/3"), "tool_waiting")
    for path in ("/approvals", "/waiting"):
        [entry] = listed = (await team.get(path)).json()
        check(listed, schema_of(path))
        body = {"allow": True, "arguments": {}} if "id" in entry else {"value": {"signed": True}}
        await team.post(f"{path}/{entry.get('id') or entry['call_id']}", json=body)
    await team.delete(aborted := await send(team, "hold"))
    unparsed = await send(team, "x", output={"type": "integer"})
    others = [await send(team, "explode"), await send(team, "Hi")]
    for handle in [paying, signing, aborted, unparsed, *others]:
        check(await settled(team, handle), schema_of("/handles/{id}"))
        for _, event in await follow(team, handle):
            check(event, schema_of("/handles/{id}/events")["properties"]["data"]["contentSchema"])
    history = (await team.get("/agents/echo/1/messages")).json()
    check(history, schema_of("/agents/{kind}/{id}/messages"))
    check((await team.get("/agents/echo/1/turns")).json(), schema_of("/agents/{kind}/{id}/turns"))
    for path in ("/tree", "/conversations"):
        check((await team.get(path)).json(), schema_of(path))
