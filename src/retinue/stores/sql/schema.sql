-- The tables of a SQLite or PostgreSQL store. Each store fills in the words that follow a dollar
-- sign. `due` and a notice's `at` are Unix seconds, and all other times are Unix microseconds.
--
-- A planner that last saw an index empty, or one value in a column, would read a whole index to find
-- a row. So some indexes have a condition that every row meets, and serve only the queries that
-- imply it. A column that one tests for NULL has no NOT NULL, or SQLite would drop the test.

-- There is a row for each conversation. With a `token` it is leased, and `due` is the end of the
-- lease. Without one, `due` says since when it has waited in `queue`, and is NULL if it has no work
-- or its `running` turn is parked. `delayed` counts its delayed sends. No handle of it has more
-- controls than `most_controls`, so they need to be counted only when that reaches the capacity.
-- `number` and `events` are those of its running turn, whose writes then need no other row.
-- An index cannot hold a very long name, so `agent`, `kind` and `queue` then end in a digest.
CREATE TABLE agents (
    agent $text PRIMARY KEY,
    long_name $text,
    kind $text,
    queue $text NOT NULL,
    generation BIGINT NOT NULL,
    since BIGINT NOT NULL,
    state $text NOT NULL,
    queued BIGINT NOT NULL,
    delayed BIGINT NOT NULL,
    most_controls BIGINT NOT NULL,
    running $text,
    is_waiting BOOLEAN NOT NULL,
    token BIGINT,
    owner $text,
    due DOUBLE PRECISION,
    writes BIGINT NOT NULL,
    number BIGINT NOT NULL,
    events BIGINT NOT NULL,
    length BIGINT NOT NULL,
    journal_of BIGINT NOT NULL,
    through BIGINT NOT NULL,
    sends BIGINT NOT NULL,
    turns BIGINT NOT NULL,
    latest $text,
    ended $text,
    usage $bytes,
    link $bytes
) $busy;
CREATE INDEX agents_leased ON agents (queue, due) WHERE token IS NOT NULL;
CREATE INDEX agents_waiting ON agents (queue, due) WHERE token IS NULL AND due IS NOT NULL;
CREATE INDEX agents_by_change ON agents (kind, since, agent) WHERE generation >= 0;
-- Those that have a delayed send lie apart, so `Forget` need not pass over them.
CREATE INDEX agents_by_state ON agents (kind, state, sign(delayed), since, agent)
    WHERE kind IS NOT NULL;

-- There is a row for each send. An agent's inbox is its queued handles, in the order of `number`.
-- A handle is settled once it has an `expires_at`. `size` is that of its payload.
-- One that has yet to join the inbox has the state 'delayed'.
CREATE TABLE handles (
    handle $text PRIMARY KEY,
    agent $text NOT NULL,
    kind $text,
    number BIGINT NOT NULL,
    fingerprint $text NOT NULL,
    size BIGINT NOT NULL,
    is_listed BOOLEAN NOT NULL,
    sent_at BIGINT NOT NULL,
    state $text NOT NULL,
    has_failed BOOLEAN NOT NULL,
    started_at BIGINT,
    expires_at BIGINT,
    outcome $bytes
) $busy;
CREATE INDEX handles_inbox ON handles (agent, state, number);
CREATE INDEX handles_expiry ON handles (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX handles_queued ON handles (kind, sent_at) WHERE state = 'queued' AND kind IS NOT NULL;
CREATE INDEX handles_failed ON handles (kind, expires_at) WHERE has_failed;

-- The transcripts. A row is an `ops.Turn` that has settled.
CREATE TABLE turns (
    agent $text NOT NULL,
    handle $text,
    status $text NOT NULL,
    number BIGINT NOT NULL,
    entry $bytes,
    context $bytes,
    input $bytes,
    summary $bytes,
    started_at BIGINT,
    ended_at BIGINT,
    is_listed BOOLEAN NOT NULL,
    PRIMARY KEY (agent, number)
);
CREATE INDEX turns_by_handle ON turns (agent, handle, number) WHERE handle IS NOT NULL;

-- The named budgets, and the pools of the others. `data` is an `ops.StoredBudget` in MessagePack.
CREATE TABLE budgets (
    name $text PRIMARY KEY,
    expires_at BIGINT,
    data $bytes NOT NULL
) $busy;
CREATE INDEX budgets_expiry ON budgets (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE journal (
    agent $text NOT NULL,
    position BIGINT NOT NULL,
    entry $bytes NOT NULL,
    PRIMARY KEY (agent, position)
) $busy;

CREATE TABLE events (
    handle $text NOT NULL,
    position BIGINT NOT NULL,
    event $bytes NOT NULL,
    PRIMARY KEY (handle, position)
) $busy;

-- The small things that belong to a handle, each under a `tables.Role`, in the order of `serial`.
CREATE TABLE items (
    serial $serial,
    handle $text NOT NULL,
    role $text NOT NULL,
    name $text,
    data $bytes,
    target $text,
    UNIQUE (handle, role, name)
) $busy;

-- There is a row for each `ops.Request` of an agent's running turn, and for each other timer. Such a
-- timer has its handle's id, the role 'send' or 'park', and nothing after `asked_at`, which is when
-- the send was sent, or 0. Here `due` is in microseconds.
CREATE TABLE requests (
    id $text PRIMARY KEY,
    agent $text NOT NULL,
    role $text NOT NULL,
    due BIGINT,
    asked_at BIGINT,
    kind $text,
    tool $text,
    owner $text,
    long_owner $text,
    data $bytes
) $busy;
CREATE INDEX requests_by_agent ON requests (agent, role, due);
CREATE INDEX requests_due ON requests (due, asked_at, id) WHERE due IS NOT NULL;
CREATE INDEX requests_in_order ON requests (role, asked_at, id) WHERE data IS NOT NULL;
CREATE INDEX requests_by_kind ON requests (role, kind, asked_at, id) WHERE kind IS NOT NULL;
CREATE INDEX requests_by_tool ON requests (role, tool, asked_at, id) WHERE tool IS NOT NULL;
CREATE INDEX requests_by_owner ON requests (role, owner, asked_at, id) WHERE owner IS NOT NULL;
