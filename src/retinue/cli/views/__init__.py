"""The ways to show a turn while it runs."""
