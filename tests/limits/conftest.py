"""Each test here runs under the operating system's cap on memory, as do the programs it starts.

The values are written out as docs/limits.md states them. None is imported or patched.
"""

import gc
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.limits.kit import MIB, RUNS_SLOW
from tests.support.needs import missing

ROOM_MIB = 256
PATIENCE = 3600 if RUNS_SLOW else 180  # seconds


def pytest_configure(config):
    config.addinivalue_line("markers", f"memory(mib): the test may add this much, not {ROOM_MIB}")


@pytest.fixture(autouse=True)
def cap(request):
    """The test may add so many MiB of heap and threads' stacks to what the process has now."""
    if sys.platform != "linux":
        missing("needs Linux, where RLIMIT_DATA caps all of a process's memory")
    import resource

    marker = request.node.get_closest_marker("memory")
    room = (marker.args[0] if marker else ROOM_MIB) * MIB
    gc.collect()  # or an earlier test's garbage would count as room
    held = int(re.search(r"VmData:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + room, before[1]))
    # Work that runs out of memory may be retried for ever.
    usual = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("It hangs under the cap."))
    signal.alarm(PATIENCE)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, usual)
    resource.setrlimit(resource.RLIMIT_DATA, before)
