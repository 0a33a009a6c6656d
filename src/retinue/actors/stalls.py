"""Telling when a whole tree has stopped, waiting for something outside it."""

from collections.abc import Container, Iterator

from trio.lowlevel import Task

from retinue.actors.cell import Cell
from retinue.actors.job import Job
from retinue.actors.root import Root


def stalled_jobs(root: Root, parked: Container[Task]) -> list[Job]:
    """The topmost running jobs, if each task at work is `parked` or waits for another job."""
    cells = root.needs()
    seen = set(cells)
    for cell in cells:
        waiting = {wait.task: needed for wait in cell.waits if (needed := list(wait.needs()))}
        if cell.running is None or cell.task is None:
            return []
        if any(task not in parked and task not in waiting for task in _leaves(cell.task, cell)):
            return []
        busy = [child for child in cell.children if child.running or child.mailbox]
        for other in (*busy, *(other for needed in waiting.values() for other in needed)):
            if other not in seen:
                seen.add(other)
                cells.append(other)
    return [cell.running for cell in cells if cell.running and cell.running.parent is None]


def _leaves(task: Task, cell: Cell) -> Iterator[Task]:
    nurseries = [n for n in task.child_nurseries if n not in cell.lifespan_nurseries]
    children = [child for nursery in nurseries for child in nursery.child_tasks]
    if not children:
        yield task
    for child in children:
        yield from _leaves(child, cell)
