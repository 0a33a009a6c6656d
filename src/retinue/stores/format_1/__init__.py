"""All that the stores know of format 1, which they migrate when they are opened.

Each store reads a conversation as a `reading.OldAgent`. A store sees only bytes, so it is given an
`Upgrade` that turns that into an `ops.StoredAgent`, which it then imports.
"""
