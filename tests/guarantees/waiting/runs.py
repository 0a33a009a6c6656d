"""Plays a program on a virtual clock, in an order of tasks that its seed fixes."""

from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

from tests.guarantees.waiting.audit import audit
from tests.guarantees.waiting.play import Play
from tests.guarantees.waiting.site import virtual_store


def run(program, host, place):
    """`place` is "spawned", "memory" or "store". Returns the play, which has passed its audit."""
    with (
        virtual_store() if place == "store" else nullcontext() as url,
        patch("retinue.durable.parking._MOST_RESTING", 50 if program.seed % 4 else 0),
    ):
        play = Play(program, place if place == "spawned" else url)
        try:
            hang = host(program.seed).run(partial(play.run, audit), bool, bool)
            assert not hang, hang
        except BaseException as error:
            error.add_note(f"in {program}")
            raise
    return play
