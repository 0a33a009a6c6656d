"""The errors of code that runs on the wrong loop or thread."""

from retinue.errors import RetinueError


def wrong_loop(message: str) -> RetinueError:
    return RetinueError(message, code="WRONG_LOOP")


def is_asyncio_on_trio(error: BaseException) -> bool:
    """Whether this is how asyncio, or trio itself, refuses asyncio code in a trio task."""
    text = error.args[0] if error.args else None
    return (
        isinstance(error, RuntimeError | TypeError)
        and isinstance(text, str)
        and text.startswith(("no running event loop", "trio.run received unrecognized yield"))
    )
