"""Plays random programs on a real store and the real clock, each in a store of its own."""

import os
from collections import Counter

import anyio

UNIT = 0.1


def play_on(request, store, host_loop, seeds, new_play, *arguments):
    """`new_play(seed, url, unit)` makes each play, whose `run` gets the `arguments`.

    Returns how often each kind of moment came.
    """
    counts = Counter()
    urls = {seed: _new_store(request, store) for seed in seeds}

    async def play_some():
        while urls:
            seed, url = urls.popitem()
            play = new_play(seed, f"{url}&lease={10 * UNIT}", UNIT)
            try:
                await play.run(*arguments)
            except Exception as error:
                error.add_note(f"in {play.program}")
                raise
            counts.update(play.site.counts)

    async def play_all():
        async with anyio.create_task_group() as group:
            for _ in range(6):
                group.start_soon(play_some)

    anyio.run(play_all, backend=host_loop)
    print(dict(counts))
    return counts


def _new_store(request, store):
    name = os.urandom(4).hex()
    if store == "sqlite":
        return f"sqlite:///{request.getfixturevalue('tmp_path')}/{name}.db?patience=30"
    server = request.getfixturevalue(store)
    return f"{server.url}?prefix={name}" if store == "valkey" else server.store_url()
