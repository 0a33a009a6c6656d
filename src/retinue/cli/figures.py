"""Counts, times and costs, as people read them."""

from retinue.messages.usage import Usage


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m {rest:02}s" if minutes else f"{seconds:.1f}s"


def dollars(usage: Usage) -> str:
    """Empty if no price is known."""
    if usage.usd is None:
        return ""
    return f"${usage.usd:,.2f}" if usage.usd >= 1 else f"${usage.usd:.4f}"


def spent(usage: Usage) -> str:
    figures = [count(usage.requests, "request"), count(usage.total_tokens, "token"), dollars(usage)]
    return ", ".join(filter(None, figures))
