"""Write docs/api.md again: `python -m tests.api`."""

from tests.api.page import PAGE, render

PAGE.write_text(render(), encoding="utf-8", newline="\n")
