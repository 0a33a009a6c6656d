from tests.durable.conftest import durable, store, valkey

__all__ = ["durable", "store", "valkey"]
