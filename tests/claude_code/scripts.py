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
