"""`retinue batch`: one turn for each row of a table."""

from retinue.cli.batch.command import batch

__all__ = ["batch"]
