from tests.agents.conftest import s  # noqa: F401
