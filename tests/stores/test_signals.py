"""What `ops.py` promises of signals and of the requests of actions, on every store."""

import pytest
import trio
from msgspec.structs import replace

from retinue.stores import ops
from retinue.stores.ops import (
    Abort,
    Answer,
    Claim,
    Control,
    Delete,
    Deliver,
    Export,
    Fire,
    Import,
    ListRequests,
    Park,
    Renew,
    Rewind,
    Told,
    Write,
)
from tests.stores.processes import DONE, A, B, ask, durable, post, race, running

CLAIM = Claim("kind", 1)


def control(id):
    return Control(id, b"\xff" + id.encode())


def signal(id, agent=A):
    return Deliver(agent, control(id))


def late(id):
    return Control(id, b"")


async def controls_by_handle(process):
    stored = await process.do(Export(A))
    return {h.handle: [each.id for each in h.controls] for h in stored.handles if h.controls}


async def test_a_running_turn_is_told_of_each_signal_once_and_in_order(one, two):
    lease = await one.start()
    signals = [*map(signal, "zaM"), Deliver(A, Control("z", b"other"))]
    assert [await two.do(each) for each in signals] == ["given"] * 4
    await one.hears(Told(A))
    assert await one.do(Renew(lease)) == [*map(control, "zaM")]


async def test_a_signal_goes_to_the_oldest_listed_send(one):
    await one.turn("settled")
    await one.batch(post("resets", is_listed=False), CLAIM, post("unlisted", is_listed=False))
    assert await one.batch(signal("x"), signal("x", B)) == ["absent"] * 2
    await one.batch(
        post("later", delay=900), post("soonest", delay=300, is_listed=False), signal("a"),
        post("sooner", at=2**52), post("soon", delay=600), signal("b"),
        post("first"), post("second"), signal("c"),
    )  # fmt: skip
    assert await controls_by_handle(one) == {"later": ["a"], "soon": ["b"], "first": ["c"]}


@pytest.mark.parametrize("delay", [None, 0.05])
async def test_a_send_keeps_its_signals_in_order_for_its_claim(one, two, delay):
    ids = [str(n * 7919 % 300) for n in range(300)]
    await two.batch(post("h", delay=delay), *map(signal, ids))
    await trio.sleep(delay or 0)
    _, (claimed,) = await one.batch(Fire(), CLAIM)
    assert claimed.controls == [*map(control, ids)]
    await one.do(Write(claimed.lease, absorbed=[*map(late, ids[:-2])]))
    assert (await one.resume(claimed.lease)).controls == [*map(control, ids[-2:])]


async def test_a_signal_wakes_a_parked_turn_and_a_repeat_does_not(one):
    lease = await one.start()
    await one.batch(signal("a"), Write(lease, release=True, park=Park(["a"], seconds=600)))
    assert await one.batch(signal("a"), CLAIM) == ["given", []]
    _, (claimed,), timer = await one.batch(signal("b"), CLAIM, Fire())
    assert (claimed.controls, timer) == ([*map(control, "ab")], None)


async def test_a_turn_that_is_being_aborted_takes_no_signal_and_passes_none_on(one):
    await one.start()
    await one.batch(post("next"), signal("a"), Abort(A, "h", b""))
    assert await one.batch(signal("a"), signal("b")) == ["absent"] * 2
    assert await controls_by_handle(one) == {"h": ["a", Abort.ABORT]}


@pytest.mark.parametrize("ending", ["settled", "aborted", "delayed", "rewound", "deleted"])
async def test_signals_go_with_their_send(one, ending):
    await one.batch(post("h", delay=600 if ending == "delayed" else None), signal("a"))
    if ending == "settled":
        await one.do(Write((await one.claim()).lease, settlement=replace(DONE, again=b"")))
    else:
        ends = {"rewound": Rewind(A, "h", b""), "deleted": Delete(A)}
        await one.do(ends.get(ending, Abort(A, "h", b"")))
    assert await one.do(signal("b")) == "absent"
    await one.batch(post("h", repeats=True), post("next"))
    assert (await one.claim()).controls == []


async def test_a_send_is_full_only_while_it_has_that_many_controls(url, monkeypatch):
    monkeypatch.setattr(ops, "SIGNAL_CAPACITY", 2)
    async with running(url) as one:
        await one.do(post("delayed", delay=600))
        assert await one.batch(*map(signal, "abca")) == ["given", "given", "full", "given"]
        lease = await one.start()
        for ids in ("abc", "cde"):
            assert await one.batch(*map(signal, ids)) == ["given", "given", "full"]
            await one.do(Write(lease, absorbed=[*map(late, ids)]))
        await one.do(Write(lease, settlement=DONE))
        stored = await one.do(Export(A))
        answers = await one.batch(signal("c"), Delete(A), Import(stored), signal("c"))
        assert answers == ["full", None, True, "full"]


@pytest.mark.parametrize("closer", [Fire(), signal("s")], ids=["fired", "signalled"])
async def test_requests_that_are_due_close_in_that_order_and_before_a_signal(one, closer):
    lease, other = await one.start(), await one.start("i", B)
    due = [("a", 1, 0.003), ("b", 2, 0.002), ("d", 1, 0.002), ("C", 1, 0.002), ("e", 3, 0.001)]
    asked = [ask(id, "action", asked_at, timeout=timeout) for id, asked_at, timeout in due]
    await one.batch(Write(lease, asked=asked), Write(other, asked=[ask("x", timeout=600)]))
    await trio.sleep(0.01)
    await one.batch(closer, signal("s"))
    assert await one.do(Renew(lease)) == [*map(late, "eCdba"), control("s")]
    assert (await one.listing()).condition == "running"
    assert await one.request_ids() == ["x"]


async def test_the_request_of_an_action_is_neither_listed_nor_answered(one):
    lease = await one.start()
    await one.do(Write(lease, asked=[ask("x", "action"), ask("y", "action", timeout=600)]))
    for role in ops.RequestRole.__args__:
        lists = (ListRequests(role, 9, **each) for each in ({}, {"ids": ["x"]}, {"agent": A}))
        assert await one.batch(*lists, Answer(role, control("x"), "h")) == [[], [], [], False]
    await one.batch(signal("s"), Write(lease, withdrawn=["x"]))
    assert (await one.listing()).condition == "waiting"
    assert await one.batch(Write(lease, withdrawn=["y"]), Fire()) == [True, None]
    assert await one.do(Renew(lease)) == [control("s")]
    assert (await one.listing()).condition == "running"


async def test_the_id_of_an_action_is_not_remembered(one):
    lease = await one.start()
    asked = [ask("x", "action"), ask("y", "action", timeout=0), ask("z")]
    await one.batch(Write(lease, asked=asked, withdrawn=["x", "z"]), Fire())
    await one.do(Write(lease, absorbed=[late("y")]))
    early = (Answer("result", control(id), "h") for id in "xyz")
    assert await one.batch(*early) == [True, True, False]


async def test_signals_and_the_requests_of_actions_move_with_their_agent(one):
    async with running(None) as source:
        await source.batch(post("delayed", delay=600), signal("d"), post("h"), signal("z"))
        asked = [ask("x", "action", timeout=0), ask("y", "action")]
        await source.batch(signal("a"), Write((await source.claim()).lease, asked=asked))
        stored = await source.do(Export(A))
    assert await one.batch(Import(stored), Export(A)) == [True, stored]
    await one.do(signal("b"))
    assert await controls_by_handle(one) == {"delayed": ["d"], "h": [*"zaxb"]}
    assert (await one.listing()).condition == "waiting"


@durable
@pytest.mark.parametrize("rival", ["claim", "park", "settlement", "abort", "deadline", "delay"])
async def test_a_signal_is_neither_lost_nor_left_behind_in_a_race(one, two, rival):
    for n in range(6):
        agent, handle, timer = f"kind/{n}", f"h{n}", f"x{n}"
        await one.do(post(handle, agent, delay=1e-6 if rival == "delay" else None))
        lease = None if rival in ("claim", "delay") else (await one.claim()).lease
        if rival == "deadline":
            await one.do(Write(lease, asked=[ask(timer, "action", timeout=0)]))
        other = {
            "claim": CLAIM,
            "park": Write(lease, release=True, park=Park()),
            "settlement": Write(lease, settlement=DONE),
            "abort": Abort(agent, None, b""),
        }.get(rival, Fire())
        answer, _ = await race((two, signal("s", agent)), (one, other))
        (stored,) = (await one.do(Export(agent))).handles
        assert answer == "given" or rival in ("settlement", "abort")
        assert [each.id for each in stored.controls] == {
            "settlement": [],
            "abort": ["s", Abort.ABORT] if answer == "given" else [Abort.ABORT],
            "deadline": [timer, "s"],
        }.get(rival, ["s"])
        if rival == "park":
            assert (await one.claim()).controls == [control("s")]
        await one.do(Delete(agent))
