"""Users' callbacks may be sync or async."""

import inspect
from collections.abc import Callable
from typing import Any


async def call_back(function: Callable[..., Any], *arguments: object) -> Any:
    """A sync one runs right here on the trio thread, so it should not block."""
    value = function(*arguments)
    return await value if inspect.isawaitable(value) else value
