"""Each protocol's folder has a `protocol.py`, for the tests that run on all of them."""

from importlib import import_module
from pathlib import Path

_modules = [
    import_module(f"tests.models.{path.parent.name}.protocol")
    for path in sorted(Path(__file__).parent.glob("*/protocol.py"))
]
PROTOCOLS = {module.RECORDINGS: module for module in _modules}


def model_of(protocol, url, **options):
    return protocol.MODEL("small", base_url=url + protocol.BASE_PATH, **options)
