"""Prints figures as Markdown."""


def shown(figure):
    """A number has three significant digits, or all its whole ones."""
    if isinstance(figure, float):
        return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"
    return f"{figure:,}" if isinstance(figure, int) else figure or ""


def print_table(header, rows):
    print(f"\n| {' | '.join(map(shown, header))} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(shown, row))} |")
    print(flush=True)
