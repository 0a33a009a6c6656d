import functools
import operator

import msgspec
import pytest

import retinue as r

USAGE = r.Usage(1, 2, 3, 4, 5, 6, 0.5, {"model": r.Usage(1)})
FILE = r.File(b"\x00\xff", "image/png", "a.png")
CALL = r.ToolCall("1", "t", {"a": [1.5, None]}, "wire", native={"signature": "s"})
RESULT = r.ToolResult("1", "t", "é", True, (FILE,))
MESSAGE = r.Message("assistant", (r.Thinking("hm"), r.Text("hi"), FILE, CALL), "origin")
FAILURE = r.ModelFailure("busy", "overloaded", 529, USAGE, {"error": {}})
AT = (("lead", "reader#7"), "call")
EVENTS = [
    r.TurnStarted(*AT, "1"),
    r.TurnEnded(*AT, "1", "done", USAGE),
    r.TextDelta(*AT, "a"),
    r.ThinkingDelta(*AT, "a"),
    r.RequestRetried(*AT, FAILURE, 1.5),
    r.StepCompleted(*AT, MESSAGE, USAGE),
    r.ToolStarted(*AT, CALL),
    r.ToolProgress(*AT, "1", {"done": 1}),
    r.ToolFinished(*AT, RESULT),
    r.ActorStarted(*AT, 0),
    r.ActorCrashed(*AT, r.RetinueError("no", cause=KeyError("k")).to_dict()),
    r.ActorStopped(*AT, "removed"),
]


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
@pytest.mark.parametrize(
    "values",
    [
        [r.Turn("1", "done", (MESSAGE, r.Message("tool", (RESULT,))))],
        [FAILURE, r.RefusalFailure(text="no"), r.ParseFailure("bad", "why", "{")],
        EVENTS,
    ],
)
def test_data_round_trips_and_is_told_apart_by_its_tag(codec, values):
    union = functools.reduce(operator.or_, map(type, values))
    assert codec.decode(codec.encode(values), type=list[union]) == values


def test_usages_add_up_in_every_field():
    assert r.Usage() + USAGE + USAGE == r.Usage(2, 4, 6, 8, 10, 12, 1.0, {"model": r.Usage(2)})
    assert (r.Usage(1) + r.Usage(1)).usd is None


def test_a_file_that_could_not_be_stored_is_refused():
    with pytest.raises(TypeError, match="takes bytes"):
        r.File("text", "text/plain")
