"""Captures `live-tree.svg` from a real run, in a terminal emulator.

Start a Chat Completions server, and then, from the top of the repository:

    SERVER=http://127.0.0.1:8080 python -m docs.images.capture

The README's picture came from llama.cpp with SmolLM2-135M-Instruct, set up as for the tests in
`tests/local_model`.
"""

import itertools
from html import escape
from pathlib import Path

import pyte

from tests.cli.screen import terminal

HERE = Path(__file__).parent
PROMPT = "Count the lamps in oslo.txt, lima.txt and pune.txt"
COLUMNS, WIDTH, HEIGHT, MARGIN = 84, 8.4, 19, 18
COLOURS = {"default": "#e6e6e6", "green": "#7ed07e", "cyan": "#6cc7d9", "dim": "#939aa5"}


pyte.graphics.TEXT[2] = "+italics"  # the emulator has no attribute for dim text


def look_of(cell):
    """Its colour, and whether it is bold. A blank has no look."""
    return None if cell.data == " " else ("dim" if cell.italics else cell.fg, cell.bold)


def words_in(screen, y):
    """The column, text, colour and boldness of each."""
    line = screen.buffer[y]
    for look, group in itertools.groupby(range(screen.columns), lambda x: look_of(line[x])):
        if look and (columns := list(group)):
            yield columns[0], "".join(line[x].data for x in columns), *look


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
    """Keeps the last frame that has most agents, with one done and one in a tool."""
    best, frame = 0, None
    with terminal("run", "shops:lead", PROMPT, columns=COLUMNS, cwd=HERE) as person:
        while not person.has_ended:
            before = len(person.raw)
            person.read(0.03)
            if len(person.raw) > before:
                continue  # a frame may be half drawn
            text = person.text
            if "✓" in text and "read_file" in text and text.count("\n") >= best:
                best = text.count("\n")
                frame = [list(words_in(person.screen, y)) for y in range(best + 1)]
        print(person.text)
    if frame is None:
        raise SystemExit("No frame had both an agent done and one in a tool. Nothing was written.")
    typed = [(0, "$", "green", True), (2, f'retinue run shops:lead "{PROMPT}"', "default", False)]
    (HERE.parent / "live-tree.svg").write_text(svg([typed, *frame]), encoding="utf-8")


main()
