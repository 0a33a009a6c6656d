"""Hosted agents over HTTP. It needs the `serve` extra."""

from importlib.util import find_spec

from retinue.checks import invalid

if not all(map(find_spec, ["starlette", "hypercorn", "mcp"])):
    raise invalid("Serving needs the serve extra. Run: pip install 'retinue[serve]'")

from retinue.serve.app import create_app
from retinue.serve.callers import Caller

__all__ = ["Caller", "create_app"]
