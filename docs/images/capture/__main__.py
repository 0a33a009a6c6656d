"""Captures `live-tree.svg` from a real run, in a terminal emulator.

Start a Chat Completions server, and then, from the top of the repository:

    SERVER=http://127.0.0.1:8080 python -m docs.images.capture

The README's picture came from llama.cpp with SmolLM2-135M-Instruct, set up as for the tests in
`tests/local_model`.
"""

import itertools
from html import escape
from pathlib import Path

from tests.cli.screen import terminal

HERE = Path(__file__).parent
PROMPT = "Count the lamps in oslo.txt, lima.txt and pune.txt"
COLUMNS, WIDTH, HEIGHT, MARGIN = 84, 8.4, 19, 18
COLOURS = {"default": "#e6e6e6", "green": "#7ed07e", "cyan": "#6cc7d9", "red": "#f07878"}


def rows_of(screen):
    """Each line, as (column, text, colour, bold) for each run of cells that look alike."""
    for y in range(screen.cursor.y + 1):
        cells = [(x, screen.buffer[y][x]) for x in range(screen.columns)]
        runs = itertools.groupby(
            cells, lambda cell: (cell[1].fg, cell[1].bold, cell[1].data == " ")
        )
        yield [
            (run[0][0], "".join(cell.data for _, cell in run), colour, bold)
            for (colour, bold, is_blank), group in runs
            if not is_blank and (run := list(group))
        ]


def svg(rows):
    width, height = COLUMNS * WIDTH + 2 * MARGIN, len(rows) * HEIGHT + 2 * MARGIN
    words = [
        f'<text x="{MARGIN + x * WIDTH:.1f}" y="{MARGIN + y * HEIGHT + 14}" '
        f'textLength="{len(text) * WIDTH:.1f}" fill="{COLOURS.get(colour, COLOURS["default"])}"'
        f"{' font-weight=' + repr('bold') if bold else ''}>{escape(text)}</text>"
        for y, row in enumerate(rows)
        for x, text, colour, bold in row
    ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
            'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">',
            f'<rect width="{width:.0f}" height="{height}" rx="8" fill="#1d2127"/>',
            *words,
            "</svg>\n",
        ]
    )


def main():
    """Keeps the last frame that has most agents, with some done and some at work."""
    best, frame = 0, None
    with terminal("run", "shops:lead", PROMPT, columns=COLUMNS, cwd=HERE) as person:
        while not person.has_ended:
            before = len(person.raw)
            person.read(0.03)
            if len(person.raw) > before:
                continue  # a frame may be half drawn
            text = person.text
            if "✓" in text and "waiting" in text and text.count("\n") >= best:
                best, frame = text.count("\n"), list(rows_of(person.screen))
        print(person.text)
    if frame is None:
        raise SystemExit("No frame had both an agent done and one at work. Nothing was written.")
    typed = [(0, "$", "green", True), (2, f'retinue run shops:lead "{PROMPT}"', "default", False)]
    (HERE.parent / "live-tree.svg").write_text(svg([typed, *frame]), encoding="utf-8")


main()
