import msgspec
import pytest
import trio

from retinue import NotRunningError, Restart, RetinueError, Supervisor
from tests.actors.puppets import Puppet, nap, outcome, shielded, states

pytestmark = pytest.mark.usefixtures("watchdog")


async def test_tree_shows_each_state(autojump_clock):
    async with Supervisor(restart=Restart(backoff=9), drain_timeout=0) as s:
        s.spawn(Puppet("idle"))
        s.spawn(Puppet("starting", enter=nap(9)))
        s.spawn(Puppet("restarting")).send(ValueError())
        s.spawn(Puppet("stopped"), restart=Restart(0, then="stop")).send(ValueError())
        busy = s.group("team").spawn(Puppet("running"))
        busy.send(nap(9)), busy.send(1)
        await trio.sleep(1)
        *actors, team = s.tree().children
    assert [node.state for node in actors] == [node.name for node in actors]
    assert [node.restarts for node in actors] == [0, 0, 1, 0]
    leaf = {"name": "running", "state": "running", "queued": 1, "restarts": 0, "children": ()}
    assert msgspec.to_builtins(team) == leaf | {"name": "team", "children": (leaf,)}


async def test_remove_aborts_stops_and_forgets_for_every_caller(autojump_clock):
    async with Supervisor() as s:
        actor = s.spawn(Puppet("a", leave=nap(2)))
        handles = [actor.send(nap(9)) for _ in range(4)]
        await trio.sleep(1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(s.remove, actor)
            nursery.start_soon(s.remove, actor)
        assert (trio.current_time(), s.tree().children) == (3, ())
        assert states(handles) == ["aborted"] * 4
        with pytest.raises(NotRunningError, match="removed"):
            actor.send(1)
        assert await s.spawn(actor).ask(1) == 1


async def test_removing_a_group_stops_its_children_last_first_and_frees_their_names(autojump_clock):
    log = []
    async with Supervisor() as s:
        group = s.group("team")
        group.spawn(Puppet("a", log)), group.group("inner").spawn(Puppet("b", log))
        await trio.sleep(1)
        await s.remove(group)
        assert log[2:] == ["-b", "-a"]
        s.spawn(Puppet("b"))
        with pytest.raises(NotRunningError):
            group.spawn(Puppet())


@pytest.mark.parametrize("where", ["receive", "shielded", "leave", "background", "sibling"])
async def test_an_actor_can_be_removed_from_anywhere_and_still_cleans_up(
    autojump_clock, where, caplog
):
    async with Supervisor() as s:
        actor = s.spawn(Puppet("a", leave=nap(2)))

        async def remove():
            await s.remove(actor)

        if where == "leave":
            actor.leave = nap(2, remove)
        elif where == "background":
            actor.background = shielded(remove)
        elif where == "sibling":
            await s.spawn(Puppet()).ask(remove)
        else:
            await outcome(actor.send(remove if where == "receive" else shielded(remove)))
    assert (actor.log, trio.current_time(), caplog.text) == (["+a", "-a"], 2, "")
    assert "a" not in [child.name for child in s.tree().children]


@pytest.mark.parametrize("where", ["receive", "leave"])
async def test_two_actors_can_remove_each_other(autojump_clock, where):
    async with Supervisor() as s:
        a, b = s.spawn(Puppet("a")), s.spawn(Puppet("b"))
        for one, other in ((a, b), (b, a)):
            work = shielded(nap(1, lambda other=other: s.remove(other)))
            one.send(work) if where == "receive" else setattr(one, "leave", work)
    assert (a.log, b.log, s.tree().children) == (["+a", "-a"], ["+b", "-b"], ())
    assert trio.current_time() <= 2


@pytest.mark.parametrize("moment", [1, 3, 5], ids=["leaving", "backoff", "entering"])
async def test_an_actor_removed_during_a_restart_stays_away(autojump_clock, moment):
    events = []
    async with Supervisor(restart=Restart(backoff=2), on_event=events.append) as s:
        actor = s.spawn(Puppet("a", leave=nap(2)))
        await outcome(actor.send(ValueError()))
        actor.enter, handle = nap(2), actor.send(1)
        await trio.sleep(moment)
        await s.remove(actor)
        await trio.sleep(9)
    assert (handle.state, actor.log) == ("aborted", ["+a", "-a"])
    assert [type(event).__name__ for event in events[1:]] == ["ActorCrashed", "ActorStopped"]


async def test_an_error_from_on_event_is_logged_and_harms_nobody(autojump_clock, caplog):
    async with Supervisor(on_event=lambda event: 1 / 0) as s:
        assert await s.spawn(Puppet()).ask(1) == 1
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


class Undecorated(Puppet):
    async def lifespan(self):
        yield


WRONG = {
    "strategy": lambda s: Supervisor(strategy="all"),
    "restart": lambda s: s.group("g", restart=0),
    "on_event": lambda s: Supervisor(on_event=[]),
    "plain function": lambda s: Supervisor(on_event=nap(1)),
    "drain_timeout": lambda s: Supervisor(drain_timeout=float("nan")),
    "max_restarts": lambda s: Restart(-1),
    "within": lambda s: Restart(within=0),
    "backoff": lambda s: Restart(backoff="1"),
    "then": lambda s: Restart(then="ignore"),
    "capacity": lambda s: s.spawn(Puppet(), capacity=0),
    "type Actor": lambda s: s.spawn(Puppet),
    "printable": lambda s: Puppet("a\nb"),
    "name must": lambda s: s.group(""),
    "named 'a'": lambda s: s.group("a").spawn(Puppet("a")),
    "asynccontextmanager": lambda s: s.spawn(Undecorated()),
    "not spawned": lambda s: s.remove(Puppet()),
    "What remove": lambda s: s.remove("a"),
    "already open": lambda s: s.__aenter__(),
}


@pytest.mark.parametrize("words", WRONG)
async def test_a_wrong_option_says_what_to_change(autojump_clock, words):
    async with Supervisor() as s:
        with pytest.raises(RetinueError, match=words) as caught:
            await WRONG[words](s)
    assert caught.value.code == "INVALID_OPTIONS"


async def test_an_actor_runs_under_one_open_supervisor(autojump_clock):
    with pytest.raises(NotRunningError, match="async with"):
        Supervisor().spawn(Puppet())
    async with Supervisor() as one, Supervisor() as two:
        with pytest.raises(RetinueError, match="already running"):
            two.spawn(one.spawn(Puppet()))
