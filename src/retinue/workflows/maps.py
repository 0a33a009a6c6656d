"""The action that does the same for many items.

Only the items are stored. What is done for each is a part of the workflow's function, and so is
run again by a resume, with the stored outcomes of its own actions.
"""

from collections.abc import Awaitable, Callable, Iterable
from itertools import islice
from typing import Any

from retinue.actors.tasks import each
from retinue.agents.actions import Acted
from retinue.checks import invalid
from retinue.packing import pack
from retinue.workflows.run import MAX_ACTIONS, Branch, Run, value_of
from retinue.workflows.values import name_of_class, read, shown_type, written

Do = Callable[[Branch, int, Any], Awaitable[Any]]
"""Does the work for the item with this index."""


async def map_items(
    run: Run, above: Branch, name: str, do: Do, items: Iterable[Any], kind: Any, width: int,
    acted: Acted | None,
) -> list[Any]:  # fmt: skip
    if acted is None:
        await run.admit(name, above)
        value, type_name = _stored(name, items, kind)
        acted = run.start(name, "map", "running", None, value=value, type_name=type_name)
    stored: list[Any] = value_of(acted, Any if kind is Any else list[kind])
    results: dict[int, Any] = {}
    if acted.item is not None and not acted.is_kept:
        # It fails as it did before, and so starts none of the items that it had not come to.
        results[acted.item] = await do(Branch(above), acted.item, stored[acted.item])
    if not acted.is_open and acted.state != "done":
        acted = run.start(
            name, "map", "running", acted, value=acted.value, type_name=acted.type_name
        )
    work = _do_all(run, Branch(above), acted, do, stored, results, width)
    await (run.turn.tracer.action(work, name, "map") if acted.is_open else work)
    return [results[index] for index in range(len(stored))]


def _stored(name: str, items: Iterable[Any], kind: Any) -> tuple[str, Any]:
    listed = list(islice(items, MAX_ACTIONS + 1))
    try:
        if len(listed) > MAX_ACTIONS:
            raise ValueError(f"there are more than {MAX_ACTIONS:,}")
        text = written(listed)
        if kind is not Any:
            read(text, list[kind])
    except ValueError as error:
        raise invalid(
            f"The items of the map {name!r} cannot be stored as {shown_type(kind)}: {error}. Give "
            "fewer or smaller ones, such as ids, of the type that its function takes."
        ) from None
    return text, name_of_class(listed, text) if kind is Any else None


async def _do_all(
    run: Run, branch: Branch, acted: Acted, do: Do, items: list[Any], results: dict[int, Any],
    width: int,
) -> None:  # fmt: skip
    failed = None

    async def one(index: int) -> None:
        nonlocal failed
        await branch.stay_if_halted()
        try:
            results[index] = await do(branch, index, items[index])
        except Exception:
            if failed is None:
                failed = index
                try:
                    await branch.halt()
                finally:
                    branch.is_halted = False  # The others are now cancelled, and may clean up.
                raise
            await branch.stay_if_halted()

    try:
        await each([index for index in range(len(items)) if index not in results], one, width)
    except BaseException as error:
        if acted.is_open and isinstance(error, Exception):
            run.end(acted, "failed", error=pack(error), item=failed)
        elif acted.is_open:
            run.cancel(acted)
        raise
    if acted.is_open:
        run.end(acted, "done")
