import json
import pickle
import threading
from types import MappingProxyType

import pytest

import retinue as r
from retinue.models import ChatCompletions

SAID = r.Message("assistant", (r.Text("private words"),))
SPENT = {"messages": (SAID,), "partial": SAID, "usage": r.Usage(1)}
TREE = [
    (r.RetinueError, Exception, "RETINUE_ERROR", {}),
    (r.AbortError, r.RetinueError, "ABORTED", {"reason": "why", **SPENT}),
    (r.AgentAbortError, r.AbortError, "ABORTED", {"turn": r.Turn("1", "done", (SAID,)), **SPENT}),
    (r.ToolFatalError, r.RetinueError, "TOOL_FATAL_ERROR", {"tool_name": "t", **SPENT}),
    (
        r.InstructVariableError,
        r.RetinueError,
        "INSTRUCT_VARIABLE_ERROR",
        {"missing_variables": ["a"]},
    ),
    (r.TaskError, r.RetinueError, "TASK_ERROR", {"task_type": "t", "task_index": 0}),
    (r.ProcessError, r.RetinueError, "PROCESS_ERROR", {"exit_code": 1, "stderr": "private words"}),
    (r.ResultError, r.ProcessError, "RESULT_ERROR", {"data": {"result": "private words"}}),
    (
        r.FailureError,
        r.RetinueError,
        "FAILURE",
        {"failure": r.ParseFailure("", "", "private words")},
    ),
    (r.DeadlockError, r.RetinueError, "DEADLOCK", {"cycle": ["a", "b"]}),
    (r.MailboxFullError, r.RetinueError, "MAILBOX_FULL", {}),
    (r.NotRunningError, r.RetinueError, "NOT_RUNNING", {}),
    (r.RestartLimitError, r.RetinueError, "RESTART_LIMIT", {}),
    (r.SuspendedError, r.RetinueError, "SUSPENDED", {}),
]


def repickled(error):
    return pickle.loads(pickle.dumps(error))


@pytest.mark.parametrize(("kind", "parent", "code", "fields"), TREE)
def test_each_error_has_its_place_and_fields_also_after_pickle(kind, parent, code, fields):
    cause = ValueError("near")
    cause.__cause__ = KeyError("far")
    original = kind("no", id="7", details={"n": 1}, cause=cause, **fields)
    assert kind.__bases__ == (parent,)
    for error in (original, repickled(original)):
        assert (type(error), str(error), type(error.__cause__)) == (kind, "no", ValueError)
        assert {name: getattr(error, name) for name in fields} == fields
        described = error.to_dict()
        assert described.pop("cause")["cause"]["name"] == "KeyError"
        name = "AbortError" if code == "ABORTED" else kind.__name__
        assert described == {
            "name": name,
            "message": "no",
            "code": code,
            "id": "7",
            "details": {"n": 1},
        }
    assert "private" not in json.dumps(kind("no", **fields).to_dict())


def test_default_messages_and_fields():
    fatal = r.ToolFatalError()
    assert (fatal.message, fatal.messages, fatal.partial) == ("Fatal tool error", (), None)
    assert "a, b" in r.InstructVariableError(missing_variables=["a", "b"]).message
    assert "a -> b -> a" in r.DeadlockError(cycle=["a", "b"]).message


class Broken(dict):
    def items(self):
        raise RuntimeError


class Mute(Exception):
    def __init__(self, *, needed):
        super().__init__()

    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("details", "shown"),
    [
        ([SAID, object(), b"x"], ["<Message>", "<object>", "<bytes>"]),
        ({SAID: 1, 2: float("nan")}, {"<Message>": 1, "2": "nan"}),
        (MappingProxyType({"a": {"\ud800"}}), {"a": ["\ufffd"]}),
        ([Broken(), Mute(needed=1), 10**5000], ["<Broken>", "<Mute>", "<int>"]),
        (
            {"x-api-key": "k", "accessToken": "k", "tokens": 1},
            {"x-api-key": "[redacted]", "accessToken": "[redacted]", "tokens": 1},
        ),
    ],
    ids=range(5),
)
def test_odd_details_are_described_safely(details, shown):
    assert r.RetinueError("no", details=details).to_dict()["details"] == shown


def test_cycles_of_any_kind_are_described_and_pickled():
    web = [[] for _ in range(30)]
    for node in web:
        node += web
    error = r.RetinueError("a", cause=r.RetinueError("b"))
    error.cause.__cause__ = error
    error.details = {"itself": error, "web": web}
    assert json.loads(json.dumps(error.to_dict()))["cause"]["cause"] is None
    copy = repickled(error)
    assert copy.details["itself"] is copy is copy.cause.cause


def test_a_key_in_use_is_blanked_everywhere():
    key = "sk-made-up-for-this-test"
    model = ChatCompletions("m", api_key=key, base_url="http://127.0.0.1:1/v1")
    error = r.RetinueError(f"bad {key}", id=key, details={key: [key]}, cause=OSError(key))
    assert key not in json.dumps(error.to_dict()) + repr(model)


def test_what_pickle_cannot_carry_is_described_and_the_rest_survives():
    cause = Mute(needed=1)
    cause.__cause__ = KeyError("far")
    copy = repickled(r.AbortError("no", reason=threading.Lock(), cause=cause, **SPENT))
    assert (copy.reason, copy.messages) == ("<lock>", (SAID,))
    assert (copy.cause.code, copy.cause.details) == ("REMOTE_ERROR", {"name": "Mute"})
    assert type(copy.cause.cause) is KeyError


@pytest.mark.parametrize(
    ("field", "given", "read"),
    [
        *[
            (field, given, read)
            for field in ["subtype", "result", "terminal_reason", "session_id"]
            for given, read in [(" a ", " a "), (5, None)]
        ],
        ("api_error_status", 529, 529),
        ("api_error_status", True, None),
        ("api_error_status", "529", None),
        ("errors", [" a ", " ", 5, "b"], ["a", "b"]),
        ("errors", " a ", ["a"]),
        ("errors", {"a": 1}, []),
    ],
)
def test_a_result_error_reads_only_fields_of_the_right_type(field, given, read):
    error = r.ResultError("no", data={field: given})
    assert (getattr(error, field), error.data) == (read, {field: given})


@pytest.mark.parametrize(
    ("data", "text"),
    [
        ({"errors": ["a", " b"], "result": "r"}, "a; b"),
        ({"errors": [" "], "result": " r ", "subtype": "s"}, "r"),
        ({"result": " ", "subtype": "s", "api_error_status": 500}, "s"),
        ({"subtype": "success", "api_error_status": 500}, "API error (HTTP 500)"),
        ({"subtype": "", "api_error_status": True}, "unknown error"),
        (["not a mapping"], "unknown error"),
    ],
)
def test_error_text_is_the_most_telling_field(data, text):
    assert r.ResultError.error_text(data) == text


def test_a_result_error_is_caused_by_the_error_that_it_replaces():
    error = repickled(r.ResultError("no", original_error=r.ProcessError("gone", exit_code=1)))
    assert error.__cause__ is error.original_error
    assert error.original_error.exit_code == 1
    alive = r.ResultError("no", data="text")
    assert (alive.data, alive.exit_code, alive.original_error, alive.cause) == (
        {},
        None,
        None,
        None,
    )
