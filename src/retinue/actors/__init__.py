"""Actors, their mailboxes and their supervision. Nothing here knows of models.

Start with `mailbox`, which has the actor loop. `actor` and `handle` are its public faces, and
`supervision` restarts and stops actors. Beneath them, `root` is what all of one supervisor's actors
share, `waits` finds deadlocks, and `user_code` is the way into users' functions. `loops` says how
all this runs under asyncio, and `wrong_loops` finds code that uses another loop.
"""
