"""A stdio MCP server. Its arguments are how many tools it lists, and how many on a page.

Its tools answer with a line or a file of the size asked for, or die. The method that `HOLD` names
is answered only once the file `go` exists, and the file `held` says that it has come.
"""

import json
import os
import sys
import time
from pathlib import Path

TOOLS, PER_PAGE = map(int, sys.argv[1:])


def content(line=0, file=0, type=None, die=False):
    if die:
        sys.exit(1)
    if file:
        blob = "iVBORw0K".ljust(file, "A")  # a PNG's first bytes
        return {"type": "resource", "resource": {"uri": "a:/b", "mimeType": type, "blob": blob}}
    return {"type": "text", "text": "FILL" if line else "done"}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "sized", "version": "1"}}
        return {"result": about | {"protocolVersion": params["protocolVersion"]}}
    if method == "tools/list":
        start = int(params.get("cursor") or 0)
        end = min(start + PER_PAGE, TOOLS)
        tools = [{"name": f"t{n}", "inputSchema": {"type": "object"}} for n in range(start, end)]
        return {"result": {"tools": tools} | ({"nextCursor": str(end)} if end < TOOLS else {})}
    if method == "tools/call":
        return {"result": {"content": [content(**params.get("arguments", {}))]}}
    return {"error": {"code": -32601, "message": "No such method"}}


for message in map(json.loads, sys.stdin):
    if "id" in message:
        method, params = message["method"], message.get("params", {})
        if method == os.environ.get("HOLD"):
            Path("held").touch()
            while not Path("go").exists():
                time.sleep(0.01)
        reply = json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer(method, params)})
        size = params.get("arguments", {}).get("line", 0)
        print(reply.replace("FILL", "x" * (size - len(reply) + len("FILL"))), flush=True)
