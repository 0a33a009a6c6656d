"""Telling when a whole tree has stopped, waiting for something outside it."""

from collections.abc import Container, Iterator

from trio.lowlevel import Task

from retinue.actors.cell import Cell
from retinue.actors.job import Job


def stalled_jobs(cells: list[Cell], parked: Container[Task]) -> list[Job]:
    """The topmost jobs above the `parked` tasks, if all else at work waits for another job."""
    seen = set(cells)
    stalled: list[Job] = []
    for cell in cells:
        edges = [wait for wait in cell.waits if wait.task not in parked]
        waiting = {wait.task: needed for wait in edges if (needed := list(wait.needs()))}
        if cell.running is None or cell.task is None:
            return []
        # The actors of a supervisor that a tool has opened are looked at as cells, not as tasks.
        hosts = {other.root.nursery.parent_task for needed in waiting.values() for other in needed}
        tasks = list(_leaves(cell.task, cell, hosts))
        if any(task not in parked and task not in waiting for task in tasks):
            return []
        if any(task in parked for task in tasks):
            stalled.append(cell.running)
        busy = [child for child in cell.children if child.running or child.mailbox]
        for other in (*busy, *(other for needed in waiting.values() for other in needed)):
            if other not in seen:
                seen.add(other)
                cells.append(other)
    return [_topmost(job, seen) for job in stalled]


def _topmost(job: Job, cells: Container[Cell]) -> Job:
    while job.parent is not None and job.parent.cell in cells:
        job = job.parent
    return job


def _leaves(task: Task, cell: Cell, hosts: Container[Task]) -> Iterator[Task]:
    nurseries = [n for n in task.child_nurseries if n not in cell.lifespan_nurseries]
    children = [
        child for nursery in nurseries for child in nursery.child_tasks if child not in hosts
    ]
    if not children:
        yield task
    for child in children:
        yield from _leaves(child, cell, hosts)
