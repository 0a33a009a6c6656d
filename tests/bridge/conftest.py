import threading

import pytest


@pytest.fixture(autouse=True)
def no_bridge_thread_is_left():
    yield
    assert [each for each in threading.enumerate() if each.name == "retinue-bridge"] == []
