"""A program that has the first release store one of every kind of thing that it can.

It runs with that release's `src` and `tests` on its path, and prints what it then reads back.
`test_stored_names.py` imports it too, to read the same store in the same way with today's code. The
private names below "The first release's side" are that release's own, so a rename in today's code
must leave them as they are.
"""

import importlib
import json
import os
import sys
from pathlib import Path

import msgspec
import trio
import trio.testing

import retinue
from retinue import (
    Agent,
    Budget,
    Deny,
    File,
    Hooks,
    Instruct,
    Message,
    ModelFailure,
    ModelOptions,
    RefusalFailure,
    RetinueError,
    Supervisor,
    Text,
    Thinking,
    ToolContext,
    ToolFatalError,
    handoff,
    peer,
    subagent,
    tool,
)
from retinue.stores import ops
from retinue.testing import ScriptedModel, call

PICTURE = File(b"\x89PNG", "image/png", "dot.png")
NOTE = Message("user", (Text("A note."),))
REPLY = Message("assistant", (Text("Noted."),))

# The fields of each error, by the name under which it is stored.
ERRORS = {
    "RetinueError": {"code": "OWN", "id": "e-1", "details": {"n": 1}, "cause": KeyError("k")},
    "AbortError": {"reason": "late", "messages": [NOTE], "partial": REPLY},
    "AgentAbortError": {"reason": "late", "messages": [NOTE]},
    "ToolFatalError": {"tool_name": "pay", "messages": [NOTE]},
    "InstructVariableError": {"missing_variables": ["city"]},
    "TaskError": {"task_type": "row", "task_index": 3},
    "ProcessError": {"exit_code": 2, "stderr": "Oh."},
    "ResultError": {"data": {"subtype": "error_max_turns", "errors": ["Too many."]}},
    "FailureError": {"failure": RefusalFailure(text="No.")},
    "DeadlockError": {"cycle": ["a", "b"]},
    "MailboxFullError": {},
    "NotRunningError": {},
    "RestartLimitError": {},
    "SuspendedError": {},
}

# Each of these conversations has one settled send. It is given with the send's options.
SETTLED = {
    "tools": {"context": {"user": "ana"}},
    "handoff": {},
    "typed": {"output": list[int]},
    "stopped": {},
    "retried": {},
    "compacted": {},
    "uncompacted": {},
    "failed": {},
    "refused": {},
    "unparsed": {"output": list[int]},
    "claude": {},
} | {name: {} for name in ERRORS}


def send(s, id, **options):
    """The key makes a second call find the first one's handle, by the stored fingerprint."""
    input = "Go." if id == "claude" else Instruct("Go.", files=[PICTURE])
    return s.address("agent", id).send(input, key="first", **options)


def described(value):
    """JSON data that names the class of every struct and error in `value`."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
    elif isinstance(value, BaseException):
        fields = {name: item for name, item in vars(value).items() if not name.startswith("_")}
        fields["cause"] = value.__cause__
    elif isinstance(value, (list, tuple)):
        return [described(item) for item in value]
    elif hasattr(value, "items"):
        return {name: described(item) for name, item in value.items()}
    else:
        return value.hex() if isinstance(value, bytes) else value
    return {"class": type(value).__name__} | described(fields)


async def ending(handle):
    try:
        return await handle.result()
    except RetinueError as error:
        return error


async def read_settled(s):
    """All that a user can read of the settled sends."""
    read = {}
    for id, options in SETTLED.items():
        handle = send(s, id, **options)
        read[id] = {
            "ending": await ending(handle),
            "events": [event async for event in handle.events()],
            "history": await s.address("agent", id).history(),
        }
    return described(read)


def unfinished_agent(s, id, wait, reply):
    """An agent whose tools call `wait(name)`, and whose model gives `reply(its name, request)`."""

    def agent(name, *tools, **options):
        model = ScriptedModel(lambda request: reply(name, request))
        return Agent(model, name=name, tools=tools, hooks=Hooks(approve="defer"), **options)

    @tool(idempotent=True)
    async def work(name: str) -> str:
        await wait(name)
        return "Worked."

    @tool(approval=True)
    async def refund() -> str:
        await wait("refund")
        return "Refunded."

    child = subagent(lambda: agent("child", work), name="child", description="Help.")
    ask = peer(s.address("agent", "callee"), name="callee", description="Ask.")
    return agent(id, work, refund, child, ask)


# The first release's side.


class Retrying(ScriptedModel):
    async def respond(self, request, stream):
        stream._retrying(ModelFailure("Busy.", "overloaded", 529), 0.5)
        return await super().respond(request, stream)


class Compactor:
    threshold_tokens = 1

    def __init__(self, messages):
        self.messages = messages

    def __call__(self, _):
        return self.messages or 1 / 0


def claude_code():
    from retinue.claude_code import ClaudeCode
    from tests.claude_code import fake, scripts

    program, script = Path("fake-claude").absolute(), Path("script").absolute()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{fake.__file__}" "$@"\n')
    program.chmod(0o755)
    script.write_text(json.dumps([[*scripts.OPENING, *scripts.TURN, scripts.END]]))
    return ClaudeCode(cli_path=program, env={"FAKE_SCRIPT": str(script)}, inherit_env=False)


def settled_agent(id):
    async def draw(ctx: ToolContext) -> File:
        ctx.emit({"percent": 50})
        return PICTURE

    def agent(*script, **options):
        return Agent(ScriptedModel(script), **options)

    if id in ERRORS:
        raise getattr(retinue, id)("It went wrong.", **ERRORS[id])
    sales = handoff(agent("Sales here.", name="sales"), description="Orders.")
    return {
        "tools": lambda: agent([Thinking("Hm."), "Wait.", call(draw)], "Drawn.", tools=[draw]),
        "handoff": lambda: agent(call("transfer_to_sales"), tools=[sales]),
        "typed": lambda: agent("Seven.", "[7]", history=[NOTE, REPLY]),
        "stopped": lambda: agent(call(draw), tools=[draw], budget=Budget(requests=1)),
        "retried": lambda: Agent(Retrying(["At last."])),
        "compacted": lambda: agent("Done.", compactor=Compactor([NOTE])),
        "uncompacted": lambda: agent("Done.", compactor=Compactor(None)),
        "failed": lambda: agent(ModelFailure("No key.", "authentication", 401, raw={"a": 1})),
        "refused": lambda: agent(RefusalFailure(text="I cannot.", category="policy")),
        "unparsed": lambda: agent(*["Seven."] * 9),
        "claude": claude_code,
    }[id]()


async def store_settled(url):
    async with Supervisor(store=url) as s:
        s.host("agent", settled_agent)
        for id, options in SETTLED.items():
            await ending(send(s, id, **options))
    async with Supervisor(store=url) as s:
        return await read_settled(s)


async def store_crashed(url):
    """A worker that exits in a tool leaves a count of resumes, and no lease to wait for.

    Its kind is its own, or it would take the other unfinished turns.
    """

    async def exit(_):
        sys.exit()

    async with Supervisor(store=url) as s:
        reply = call("work", name="crashed")
        s.host("crasher", lambda id: unfinished_agent(s, id, exit, lambda *_: reply))
        await s.address("crasher", "crashed").send("Go.", key="first").result()


async def store_unfinished(url):
    """Shut a worker down in the middle of its turns, and return the handle of a steer."""
    waiting, is_steered, is_suspended = set(), trio.Event(), trio.Event()
    scripts = {
        "busy": [
            call("callee", task="Price?"),
            call("work", name="steered"),
            [call("child", task="Pack."), call("refund")],
        ],
        "callee": ["Nine."],
        "child": [call("work", name="child")],
        "doomed": [[call("work", name="unwinding"), call("work", name="fatal")]],
    }

    async def wait(name):
        if name == "fatal":
            await until("unwinding")
        waiting.add(name)
        if name == "fatal":
            raise ToolFatalError("No stock.")
        if name == "steered":
            return await is_steered.wait()
        # A fatal error is stored as a note only while another call still unwinds.
        with trio.CancelScope(shield=name == "unwinding"):
            try:
                await is_suspended.wait()
            finally:
                is_suspended.set()

    async def until(*names):
        while not waiting.issuperset(names):
            await trio.sleep(0.005)

    def reply(name, _):
        return scripts[name].pop(0) if name in scripts else call("work", name=name)

    def make(id):
        if id != "summarised":
            return unfinished_agent(s, id, wait, reply)
        return Agent(ScriptedModel(lambda _: wait(id)), compactor=Compactor([NOTE]))

    async with Supervisor(store=url, drain_timeout=0) as s:
        s.host("agent", make)
        for id in ("busy", "doomed", "summarised", "stop", "abort", "steer"):
            send(s, id)
        await until("steered", "fatal", "summarised", "stop", "abort", "steer")
        await s.address("agent", "busy").steer("Quickly.")
        is_steered.set()
        await until("child")
        while not await s.approvals():
            await trio.sleep(0.005)
        recent = await s._open_hosting().link.do(ops.Recent())
    return next(each.latest for each in recent if each.agent == "agent/busy")


async def store_unread(url, report):
    """With no worker there, store what none has read yet, and end without taking any of it back."""
    async with Supervisor(store=url) as s, trio.open_nursery() as nursery:
        (request,) = await s.approvals()
        await s.decide(request.id, Deny("too late"))
        await s.address("agent", "stop").stop()
        await s.address("agent", "abort").clear("changed my mind")
        options = {"budget": Budget(requests=1), "options": ModelOptions(temperature=0.5)}
        await send(s, "queued", output=list[int], **options).accepted()
        nursery.start_soon(s.address("agent", "steer").steer, "Slowly.")
        nursery.start_soon(s.address("agent", "reset").reset, [NOTE, REPLY])
        await trio.testing.wait_all_tasks_blocked()
        await s.approvals()  # This round trip goes behind those two.
        print(json.dumps(report), flush=True)
        os._exit(0)


def storable_names():
    """Every tag and error name that the release's own types allow in a store."""
    formats = importlib.import_module("retinue.runtime.hosted.formats")
    errors = importlib.import_module("retinue.errors")
    controls = formats.Steer | formats.Stop | formats.Decided
    roots = formats.Record, formats.Order, formats.Note, formats.Outcome, formats.AnyEvent, controls
    names, seen = [], set()

    def visit(node):
        if isinstance(node, (tuple, msgspec.Struct)) and id(node) not in seen:
            seen.add(id(node))
            if isinstance(node, msgspec.inspect.StructType) and node.tag:
                names.append(f'"{node.tag_field}":"{node.tag}"')
            for item in node if isinstance(node, tuple) else msgspec.structs.astuple(node):
                visit(item)

    visit(msgspec.inspect.multi_type_info(roots))
    classes = [each for each in vars(errors).values() if isinstance(each, type)]
    return names + [f'"name":"{c.__name__}"' for c in classes if issubclass(c, RetinueError)]


def main(url):
    report = {"storable": storable_names()}
    report["settled"] = trio.run(store_settled, url)
    report["steer"] = trio.run(store_unfinished, url)
    try:
        trio.run(store_crashed, url)
    except* SystemExit:
        pass
    trio.run(store_unread, url, report)


if __name__ == "__main__":
    main(sys.argv[1])
