from tests.durable.conftest import durable, valkey  # noqa: F401
