"""The one HTTP transport, which every provider uses. Start at `transport.py`."""
