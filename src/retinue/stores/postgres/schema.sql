-- What a PostgreSQL store has beside the tables of `sql/schema.sql`.

CREATE TABLE retinue_format (format BIGINT PRIMARY KEY);

-- A publication of all tables needs some way to tell these rows apart.
ALTER TABLE items REPLICA IDENTITY FULL;

-- Each process's last batch that changed anything, for a retry after its reply was lost.
CREATE TABLE batches (
    process TEXT COLLATE "C" PRIMARY KEY,
    number BIGINT NOT NULL,
    kept_until DOUBLE PRECISION NOT NULL,
    answers BYTEA NOT NULL
);

-- Notices are hints, so they need not outlast a crash of the server or reach its replicas.
CREATE UNLOGGED TABLE notices (
    id BIGINT GENERATED ALWAYS AS IDENTITY,
    process TEXT COLLATE "C" NOT NULL,
    at DOUBLE PRECISION NOT NULL,
    notice BYTEA NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

CREATE INDEX notices_by_process ON notices (process);

CREATE INDEX notices_age ON notices (at);

-- This counts the announcements of work, for the processes that cannot listen.
CREATE SEQUENCE announcements;
