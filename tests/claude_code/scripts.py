"""Pieces of scripts for the fake program."""


def hears(kind, **fields):
    return {"dir": "in", "frame": {"type": kind, **fields}}


def writes(kind, **fields):
    return {"dir": "out", "frame": {"type": kind, **fields}}


def exits(code, stderr=""):
    return {"exit_code": code, "stderr": stderr, "at_once": True}


def result(**fields):
    return writes("result", **{"subtype": "success", "is_error": False, "result": "Hi."} | fields)


GREETING = [
    hears("control_request", request_id="hello"),
    writes("control_response", response={"subtype": "success", "request_id": "hello"}),
]
PROMPT = [hears("user"), writes("system", subtype="init", session_id="s-1")]
OPENING = GREETING + PROMPT
END = {"exit_code": 0}

CALL = {"type": "tool_use", "id": "t1", "name": "Bash", "input": {"command": "ls"}}
USAGE = {"input_tokens": 7, "output_tokens": 1}
DELTA = {"type": "content_block_delta", "delta": {"text": "Hi"}}
TURN = [
    writes("stream_event", event={"type": "message_start", "message": {"id": "m1"}}),
    writes("stream_event", event=DELTA),
    writes("assistant", message={"id": "m1", "content": [CALL], "usage": USAGE}),
    writes("stream_event", event={"type": "message_stop"}),
    writes("user", message={"content": [{"tool_use_id": "t1", "content": "a.txt"}]}),
    result(usage=USAGE, total_cost_usd=0.5),
]
