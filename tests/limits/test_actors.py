"""Mailboxes, restarts, clean-ups and errors."""

from contextlib import asynccontextmanager

import pytest
import trio

from retinue import Actor, MailboxFullError, RestartLimitError, RetinueError, Supervisor


class Echo(Actor):
    async def receive(self, message):
        if message == "crash":
            raise KeyError(message)
        return message


class SlowToLeave(Echo):
    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.has_left = seconds, False

    @asynccontextmanager
    async def lifespan(self):
        yield
        await trio.sleep(self.seconds)
        self.has_left = True


async def crash(actor, times, apart):
    for _ in range(times):
        with pytest.raises(KeyError):
            await actor.ask("crash")
        await trio.sleep(apart)


async def test_a_mailbox_holds_65_536_messages():
    async with Supervisor() as s:
        echo = s.spawn(Echo())
        handles = [echo.send(n) for n in range(65_536)]
        with pytest.raises(MailboxFullError, match=r"65,?536.*ask\(\)"):
            echo.send("one more")
        assert await echo.ask("waits for room") == "waits for room"
        assert [await handle.result() for handle in handles] == list(range(65_536))


@pytest.mark.parametrize(("times", "apart"), [(3, 1), (20, 1.7)])
async def test_three_crashes_in_five_seconds_are_survived(autojump_clock, times, apart):
    async with Supervisor() as s:
        await crash(echo := s.spawn(Echo()), times, apart)
        assert await echo.ask("alive") == "alive"


async def test_a_fourth_crash_in_five_seconds_escalates(autojump_clock):
    with pytest.raises(RestartLimitError) as caught:
        async with Supervisor() as s:
            await crash(s.spawn(Echo()), 4, 1.6)
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(("seconds", "fits"), [(59.9, True), (60.1, False)])
async def test_a_lifespan_has_60_seconds_to_end(autojump_clock, caplog, seconds, fits):
    async with Supervisor() as s:
        await (actor := s.spawn(SlowToLeave(seconds))).ask("Hi")
    assert actor.has_left == fits
    assert ("60 seconds" in caplog.text) != fits


@pytest.mark.parametrize(("seconds", "fits"), [(4.9, True), (5.1, False)])
async def test_after_an_exception_lifespans_have_5_seconds(autojump_clock, seconds, fits):
    with pytest.raises(ZeroDivisionError):
        async with Supervisor() as s:
            await (actor := s.spawn(SlowToLeave(seconds))).ask("Hi")
            raise ZeroDivisionError
    assert actor.has_left == fits


@pytest.mark.parametrize("length", [200, 201])
def test_an_errors_dict_has_a_chain_of_200(length):
    error, messages = None, []
    for n in reversed(range(length)):
        error = RetinueError(str(n), cause=error)
    link = error.to_dict()
    while link:
        messages.append(link["message"])
        link = link["cause"]
    assert messages == [str(n) for n in range(200)]


def test_an_errors_dict_nests_20_levels():
    def inside(levels, value):
        return inside(levels - 1, {"in": value}) if levels else value

    # The dict itself is the first of them.
    assert RetinueError("", details=inside(19, 1)).to_dict()["details"] == inside(19, 1)
    assert RetinueError("", details=inside(20, 1)).to_dict()["details"] == inside(19, "<dict>")
