"""What the process holds: whether that stays flat, and whether any of it is left at the end."""

import gc
import os
import sys
import threading
from pathlib import Path
from statistics import median

import trio

# The growth that counts as flat. It does not rise with the turns, so a longer run is stricter.
ALLOWED = {"resident KiB": 8192, "blocks": 5000, "objects": 2500, "tasks": 20, "files": 40}

FEWEST_SAMPLES = 4


def sample():
    """`blocks` are Python's allocations, which include the objects that `gc` does not track."""
    trio._core._run.GLOBAL_RUN_CONTEXT.runner.deadlines._prune()  # it keeps 1,000 spent ones
    # Python's cache of attributes keeps up to 4,096 names that are otherwise dead.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "resident KiB": pages * os.sysconf("SC_PAGESIZE") // 1024,
        "blocks": sys.getallocatedblocks(),
        "objects": len(gc.get_objects()),
        "tasks": trio.lowlevel.current_statistics().tasks_living,
        "files": len(_open_files()),
    }


def growth(samples):
    """From the second quarter of the samples to the last. In the first, caches and pools fill."""
    quarter = len(samples) // 4
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        name: round(median(each[name] for each in late) - median(each[name] for each in early))
        for name in ALLOWED
    }


def holdings():
    """Every task, thread, open file or socket, and child process, each in words."""
    tasks = [trio.lowlevel.current_root_task()]
    for task in tasks:
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return {
        *(f"task {task.name} at {id(task):#x}" for task in tasks),
        *(f"thread {thread.name}" for thread in threading.enumerate()),
        *(f"{'socket' if name.startswith('socket') else 'file'} {name}" for name in _open_files()),
        *(["process"] if _has_children() else []),
    }


def _open_files():
    links = list(Path("/proc/self/fd").iterdir())
    return [f"{link.readlink()} as {link.name}" for link in links if link.is_symlink()]


def _has_children():
    """Running, or ended and never waited for."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
