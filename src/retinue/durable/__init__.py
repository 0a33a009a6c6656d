"""Agents that live at an address: senders on one side of a store, and workers on the other."""
