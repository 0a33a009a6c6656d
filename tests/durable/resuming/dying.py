"""A worker process that kills itself at a write at which no earlier one has."""

import json
import os
import re
import signal

import anyio

from retinue import Supervisor
from retinue.stores import ops
from retinue.stores.store import Link

# These are times, and the random parts of ids.
_VARYING = re.compile(
    r'(?<="at":)[\d.]+|(?<=_at":)[\d.]+|(?<="until":)[\d.]+|\d{4}-\d\d-\d\dT[\d:.]+Z|\b([0-9a-f]{8})+\b'
)


def contents(op):
    """What an operation stores, in words that are the same in every run."""
    if isinstance(op, ops.Answer):
        yield f"answer {op.control.id}"
    if not isinstance(op, ops.Write):
        return
    for data in filter(None, [op.entry, op.note]):
        yield from (json.dumps(each, separators=",:") for each in json.loads(data))
    for event in op.events:  # A compactor's id is random.
        yield json.dumps(json.loads(event) | {"at": 0, "turn_id": None})
    yield from (f"waits: asked {each.id}" for each in op.asked)
    yield from (f"waits: absorbed {each.id}" for each in op.absorbed)
    if op.withdrawn:
        yield "waits: withdrawn"
    if op.park:
        yield f"waits: park {op.lease.agent} {len(op.park.awaited)} {len(op.park.heard)}"


def serve_until_killed(serve, url, log, tried, host_loop, places, stride):
    """Die just before or after the first write that stores something which no run has stored.

    Counting writes would skip some, since what shares a write depends on timing. The file `tried`
    has a line for each place. Only those whose names begin with `places` count. It dies at one in
    every `stride` of them, and always after the start of a call is stored.
    """
    execute, lines = Link._execute, tried.read_text().splitlines()
    known = {each for line in lines for each in json.loads(line)}

    def perhaps_die(when, calls):
        names = {_VARYING.sub("0", f"{when} {each}") for c in calls for each in contents(c.op)}
        if new := [name for name in names - known if name.startswith(places)]:
            known.update(new)
            lines.append(json.dumps(new))
            if len(lines) % stride == 0 or (when == "after" and "call_started" in lines[-1]):
                tried.write_text("\n".join(lines))
                os.kill(os.getpid(), signal.SIGKILL)

    async def execute_or_die(link, number, calls):
        perhaps_die("before", calls)
        answers = await execute(link, number, calls)
        perhaps_die("after", calls)
        return answers

    async def main():
        with anyio.fail_after(60):
            async with Supervisor(store=url) as s:
                await serve(s, log)

    Link._execute = execute_or_die
    anyio.run(main, backend=host_loop)
