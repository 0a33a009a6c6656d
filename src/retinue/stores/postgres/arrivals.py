"""Sends that were made in SQL, on their way from the table `arrivals` into the inboxes.

The function in `send.sql` runs in its caller's transaction, which may stay open for hours. So it
only adds a row here, and locks nothing that a worker needs. Every batch looks for such rows as it
begins, and posts them first. To every operation, a send is thus in its inbox from its commit on.

One process at a time posts them, in the order of their ids. A row goes in the same transaction that
posts it, so a lost reply cannot post it twice.
"""

from retinue.actors.root import logger
from retinue.stores.ops import BATCH_BYTES, Post
from retinue.stores.sql import sends
from retinue.stores.sql.tables import Tables
from retinue.stores.store import MAX_BATCH

LAST = "(SELECT id FROM arrivals ORDER BY id DESC LIMIT 1)"

_FIRST = "SELECT id, octet_length(payload) FROM arrivals WHERE id <= ? ORDER BY id LIMIT ?"
_TAKE = "DELETE FROM arrivals WHERE id IN ? RETURNING id, name, handle, payload, fingerprint"


class ArrivalsFirstError(Exception):
    """Stops a batch that has found arrivals, the last of which has the id `last`."""

    def __init__(self, last: int) -> None:
        self.last = last


def post_some(t: Tables, last: int) -> bool:
    """Post a batch's worth of those up to `last`, and commit. Says if any of them may be left."""
    found, ids, size = t.rows(_FIRST, last, MAX_BATCH), [], 0
    for id, length in found:
        if size < BATCH_BYTES:
            ids.append(str(id))
            size += length
    # The caller has committed, so a send that was let in is posted even if the inbox has filled up.
    posts = [
        Post(name, name.partition("/")[0], handle, payload, fingerprint, False, repeats=True)
        for _, name, handle, payload, fingerprint in sorted(t.rows(_TAKE, ids) if ids else [])
    ]
    t.load([post.agent for post in posts], [post.handle for post in posts])
    refused = []
    for post in posts:
        if sends.post(t, post, is_watched=False).status == "conflict":
            refused.append(post)
        t.end_operation()
    t.ask(("COMMIT", ()))
    for post in refused:
        logger.warning(
            "A send from SQL to %s was dropped: before its transaction committed, the send %s took "
            "its key with other input (KEY_CONFLICT).", post.agent, post.handle,
        )  # fmt: skip
    return len(ids) < len(found) or len(found) == MAX_BATCH
