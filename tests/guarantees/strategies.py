"""How random programs are drawn. Times come from a short list, so that things often coincide."""

from hypothesis import strategies as st

from retinue import Restart
from tests.guarantees import program as p


def pick(*choices):
    return st.sampled_from(choices)


def several(item, least, most):
    return st.lists(item, min_size=least, max_size=most).map(tuple)


numbers = st.integers(0, 3)
times = st.builds(p.Time, pick(0, 0, 1, 2, 5), pick(0, 0, 1, 3))
work = st.builds(p.Work, times, pick("result", "result", "error", "fatal", "grouped fatal"))
last_steps = st.builds(p.Step, pick("answer", "answer", "failure", "refusal", "crash"), times)


def turns(depth):
    """The steps of a turn that delegates at most `depth` levels down."""
    calls = work
    if depth:
        below = turns(depth - 1)
        calls |= st.builds(p.Delegate, below) | st.builds(p.Consult, numbers, below, st.booleans())
    tool_steps = several(st.builds(p.Step, several(calls, 1, 3), times), min(depth // 2, 1), 2)
    return st.builds(lambda first, last: (*first, last), tool_steps, last_steps)


@st.composite
def rings(draw):
    """Agents that each wait for the next, and the last for the first. Chance seldom makes one."""
    ring = draw(st.permutations(range(4)))[: draw(pick(3, 2, 4))]
    steps = ()
    for agent in (ring[0], *reversed(ring[1:])):
        steps = (p.Step((p.Consult(agent, steps, draw(st.booleans())),), draw(times)),)
        if draw(pick(False, False, True)):
            steps = (p.Step((p.Delegate(steps),)),)
    return p.Send(ring[0], steps)


requests = st.one_of(
    rings(),
    st.builds(p.Send, numbers, turns(2)),
    st.builds(p.Ask, numbers, turns(2)),
    st.builds(p.Send, numbers, st.just((p.Step("crash"),))),
)
disturbances = st.one_of(
    st.builds(kind, numbers) for kind in (p.CancelHandle, p.CancelAsker, p.Clear, p.Stop, p.Remove)
)
pauses = st.builds(p.Pause, pick(0, 0.5, 1, 2, 3, 10))
leaves = st.builds(p.Leave, pick("normally", "exception", "cancel"))

# Work, time for it to get under way, and then trouble.
rounds = st.builds(
    lambda work, pause, trouble: (*work, pause, *trouble),
    several(requests, 1, 2),
    pauses,
    several(disturbances, 0, 2),
)
members = st.builds(p.Member, pick(None, None, 2, 6), pick(0, 1), st.booleans())
strategies = pick("one_for_one", "one_for_all", "rest_for_one")

programs = st.builds(
    p.Program,
    actions=st.builds(lambda rounds, end: (*sum(rounds, ()), end), several(rounds, 1, 3), leaves),
    interruption=st.none() | st.tuples(st.integers(1, 150), disturbances | leaves),
    team=pick(4, 3, 2, 1).flatmap(lambda size: several(members, size, size)),
    subagent=members,
    strategy=strategies,
    group_strategy=strategies,
    restart=st.builds(Restart, pick(3, 1, 0), backoff=pick(0, 1), then=pick("stop", "escalate")),
    drain_timeout=pick(None, None, 0, 2),
    seed=st.integers(0, 255),
)
