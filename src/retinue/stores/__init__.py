"""Inboxes, journals and leases, behind one private interface. What they hold is opaque bytes.

Start with `store.py` for how a store is used, and `ops.py` for what it must do.
"""
