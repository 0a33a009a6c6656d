"""Inboxes, journals and leases, behind one private interface. What they hold is opaque bytes."""
