"""The settings that each transaction makes for itself, and those that the server must have.

A role or a database may have defaults of its own, and through a pooler each transaction may get
another session. So a transaction relies on no default, and leaves no setting behind.
"""

from retinue.errors import RetinueError
from retinue.stores.postgres.server import Server
from retinue.stores.sql.tables import Statement

# A whole transaction may last this many times as long as one silence.
_SILENCES = 4

# A statement is planned once, perhaps while its table is empty. These leave the planner nothing but
# to look rows up by an index, which is right at any size.
_PLANNER = {
    "plan_cache_mode": "force_generic_plan",
    "enable_indexscan": "on",
    "enable_nestloop": "on",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "jit": "off",
}

# A client can go silent between its requests, while it is sent an answer, or in the middle of a
# request, and each has its own limit. The last came with version 17. It starts anew only from 0.
_SETTINGS = "SELECT " + ", ".join(
    [
        "set_config('search_path', ?, true)",
        "set_config('statement_timeout', '0', true)",
        "set_config('lock_timeout', ?, true)",
        "set_config('idle_in_transaction_session_timeout', ?, true)",
        "set_config('tcp_user_timeout', ?, true)",
        "CASE WHEN current_setting('transaction_timeout', true) IS NOT NULL THEN "
        "set_config('transaction_timeout', '0', true) || "
        "set_config('transaction_timeout', ?, true) END",
        *(f"set_config('{name}', '{value}', true)" for name, value in _PLANNER.items()),
    ]
)

# Neon and Aurora keep their data in a storage service, for which these two mean nothing.
_HAS_OWN_DISK = (
    "coalesce(current_setting('neon.timeline_id', true), '') = '' "
    "AND to_regproc('pg_catalog.aurora_version') IS NULL"
)
UNSAFE_SETTING = (
    "CASE WHEN current_setting('synchronous_commit') = 'off' THEN 'synchronous_commit' "
    f"WHEN current_setting('fsync') = 'off' AND {_HAS_OWN_DISK} THEN 'fsync' "
    f"WHEN current_setting('full_page_writes') = 'off' AND {_HAS_OWN_DISK} "
    "THEN 'full_page_writes' END"
)
"""An expression for the name of a setting that should be on, and is off."""


def begin(server: Server, lock_wait: float, silence: float) -> list[Statement]:
    """The server ends the transaction if this process stays silent for `silence` seconds."""
    limits = lock_wait, silence, silence, silence * _SILENCES
    milliseconds = (min(max(1, round(seconds * 1000)), 2**31 - 1) for seconds in limits)
    return [
        ("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE", ()),
        (_SETTINGS, (f"{server.quoted_schema}, pg_temp", *milliseconds)),
    ]


def check_safety(server: Server, unsafe_setting: str | None) -> None:
    if unsafe_setting is not None and not server.is_unsafe:
        raise RetinueError(
            f"The store {server.name} could lose accepted messages, because `{unsafe_setting}` is "
            "off. Turn it on for the server, the database and the role, or accept the risk with "
            "?unsafe=1 in the URL.",
            code="STORE_UNSAFE",
        )
