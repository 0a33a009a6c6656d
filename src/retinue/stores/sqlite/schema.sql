-- `due` is when the agent can next be claimed: now if it has work, the end of its lease if it has
-- an owner, and NULL if it is idle. Times are Unix seconds.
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
CREATE INDEX agents_due ON agents (kind, due) WHERE due IS NOT NULL;

-- An agent's inbox is its queued handles, in the order of `seq`.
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

-- What a handle has only until it settles. `role` is payload, note, control, approval, watcher,
-- wait or owned.
CREATE TABLE items (
    handle TEXT NOT NULL,
    role TEXT NOT NULL,
    name TEXT,
    data BLOB,
    UNIQUE (handle, role, name)
);
CREATE UNIQUE INDEX items_approvals ON items (name) WHERE role = 'approval';

-- Messages between the processes that share the file, kept for a minute.
CREATE TABLE notices (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    process TEXT NOT NULL,
    at REAL NOT NULL,
    notice BLOB NOT NULL
);
CREATE INDEX notices_age ON notices (at);

CREATE TABLE tokens (last INTEGER NOT NULL);
INSERT INTO tokens VALUES (0);
