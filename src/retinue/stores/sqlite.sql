-- The tables of a SQLite store. `sql.py` says what their rows mean. Times are Unix seconds.

CREATE TABLE agents (
    agent TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    queued INTEGER NOT NULL DEFAULT 0,
    running TEXT,
    token INTEGER,
    owner TEXT,
    due REAL,
    generation INTEGER NOT NULL DEFAULT 0,
    length INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX agents_leased ON agents (kind, due) WHERE token IS NOT NULL;
CREATE INDEX agents_waiting ON agents (kind, due) WHERE token IS NULL AND due IS NOT NULL;

CREATE TABLE handles (
    seq INTEGER PRIMARY KEY,
    handle TEXT NOT NULL UNIQUE,
    agent TEXT NOT NULL,
    state TEXT NOT NULL DEFAULT 'queued',
    fingerprint TEXT NOT NULL,
    events INTEGER NOT NULL DEFAULT 0,
    expires REAL,
    outcome BLOB
);
CREATE INDEX handles_inbox ON handles (agent, state);
CREATE INDEX handles_expiry ON handles (expires) WHERE expires IS NOT NULL;

CREATE TABLE journal (
    agent TEXT NOT NULL,
    position INTEGER NOT NULL,
    entry BLOB NOT NULL,
    UNIQUE (agent, position)
);

CREATE TABLE events (
    seq INTEGER NOT NULL,
    position INTEGER NOT NULL,
    event BLOB NOT NULL,
    UNIQUE (seq, position)
);

CREATE TABLE items (
    handle TEXT NOT NULL,
    role TEXT NOT NULL,
    name TEXT,
    data BLOB,
    UNIQUE (handle, role, name)
);
CREATE UNIQUE INDEX items_approvals ON items (name) WHERE role = 'approval';

-- The processes that share the file leave their notices here. Each is kept for a minute.
CREATE TABLE notices (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    process TEXT NOT NULL,
    at REAL NOT NULL,
    notice BLOB NOT NULL
);
CREATE INDEX notices_age ON notices (at);

CREATE TABLE tokens (last INTEGER NOT NULL);
INSERT INTO tokens VALUES (0);
