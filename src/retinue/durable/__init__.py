"""Agents that live at an address: senders on one side of a store, and workers on the other.

A send goes one way through these files:

1. `address` checks it, and `hosting` posts it to the store's inbox.
2. `worker` claims it under a lease (`leases`), once it has a slot for it (`slots`).
3. `runner` gets the agent from `residents` and sends to it, with a `journal` that stores each
   record. From there it is an ordinary turn.
4. The store tells the sender's process of each change, and `handles` brings the handle up to date.

`formats` says what is stored. When the sender is itself an actor, `asker` passes on what the turn
inherits, and `waits` looks for deadlocks. Without a store, the same code runs on SQLite in memory.
"""
