-- Sends from SQL. `arrivals.py` takes them from here. The words after a dollar sign are filled in.

-- `agent` is as in `agents`, and `name` is never cut short. `place` counts up for each agent.
CREATE TABLE arrivals (
    id BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    agent TEXT COLLATE "C" NOT NULL,
    place BIGINT NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    handle TEXT COLLATE "C" NOT NULL UNIQUE,
    fingerprint TEXT COLLATE "C" NOT NULL,
    payload BYTEA NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);

CREATE INDEX arrivals_by_agent ON arrivals (agent, place);

-- This is `escaped` of `durable/names.py`.
CREATE FUNCTION retinue_escaped(what text, given text) RETURNS text
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$body$$
DECLARE
    bytes bytea := convert_to(given, 'UTF8');
BEGIN
    IF length(given) > 4096 THEN
        RAISE string_data_right_truncation USING MESSAGE = format(
            'INVALID_OPTIONS: %s has %s characters, and may have 4096. Use a hash of it.',
            what, length(given));
    END IF;
    RETURN (
        SELECT coalesce(string_agg(CASE
            WHEN byte IN (45, 46, 95, 126) OR byte BETWEEN 48 AND 57 OR byte BETWEEN 65 AND 90
                OR byte BETWEEN 97 AND 122 THEN chr(byte)
            ELSE '%' || upper(lpad(to_hex(byte), 2, '0')) END, '' ORDER BY n), '')
        FROM generate_series(0, length(bytes) - 1) AS n, get_byte(bytes, n) AS byte
    );
END
$$body$$;

-- It makes the same bytes as `Address.send`, so that a key means the same from either side.
CREATE FUNCTION send(kind text, id text, text text, key text DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
SET enable_sort = off SET jit = off AS $$body$$
DECLARE
    its_name text COLLATE "C";
    its_agent text COLLATE "C";
    its_handle text COLLATE "C";
    its_fingerprint text COLLATE "C";
    message bytea;
    its_payload bytea;
    noise text := encode(sha256(uuid_send(gen_random_uuid())), 'hex');
    first_place bigint;
    last_place bigint;
    is_new boolean;
    is_known boolean;
    is_same boolean;
BEGIN
    IF send.kind IS NULL OR send.id IS NULL OR send.text IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE =
            'INVALID_OPTIONS: A send needs a kind, an id and a text. Only its key may be NULL.';
    END IF;
    IF (SELECT f.format FROM $schema.retinue_format f) <> $format THEN
        RAISE feature_not_supported USING MESSAGE =
            'STORE_FORMAT: The store has a newer format than this function. Upgrade Retinue.';
    END IF;

    its_name := $schema.retinue_escaped('kind', send.kind) || '/'
        || $schema.retinue_escaped('id', send.id);
    its_agent := CASE WHEN length(its_name) <= $longest_key THEN its_name
        ELSE left(its_name, $kept_letters) || '#'
            || left(encode(sha256(convert_to(its_name, 'UTF8')), 'hex'), 32) END;
    its_handle := CASE WHEN send.key IS NULL THEN left(noise, 24) ELSE left(encode(sha256(convert_to(
        its_name || '/' || $schema.retinue_escaped('key', send.key), 'UTF8')), 'hex'), 32) END;
    message := convert_to(
        '{"role":"user","parts":[{"type":"text","text":' || to_json(send.text)::text || '}]}', 'UTF8');
    its_fingerprint := left(encode(sha256(message), 'hex'), 32);
    its_payload := convert_to('{"type":"turn","nonce":"' || right(noise, 8) || '","message":', 'UTF8')
        || message || '}'::bytea;
    IF length(its_payload) > $max_send_mib * 1048576 THEN
        RAISE program_limit_exceeded USING MESSAGE =
            'INVALID_OPTIONS: A send to this store may have $max_send_mib MiB. Send less at once.';
    END IF;

    -- A plan for min or max that was made while the table was empty would read all these rows.
    first_place := coalesce((SELECT a.place FROM $schema.arrivals a WHERE a.agent = its_agent
        ORDER BY a.place LIMIT 1), 1);
    last_place := coalesce((SELECT a.place FROM $schema.arrivals a WHERE a.agent = its_agent
        ORDER BY a.place DESC LIMIT 1), 0);

    -- This waits for any other open transaction that has sent with the same key.
    INSERT INTO $schema.arrivals (agent, place, name, handle, fingerprint, payload)
    VALUES (its_agent, last_place + 1, its_name, its_handle, its_fingerprint, its_payload)
    ON CONFLICT (handle) DO NOTHING;
    is_new := FOUND;

    -- One statement reads both tables, so it finds a send that is just moving between them.
    SELECT bool_or(is_posted), bool_and(fingerprint = its_fingerprint) INTO is_known, is_same FROM (
        SELECT false AS is_posted, a.fingerprint FROM $schema.arrivals a WHERE a.handle = its_handle
        UNION ALL
        SELECT true, h.fingerprint FROM $schema.handles h WHERE h.handle = its_handle
        AND (h.expires_at IS NULL OR h.expires_at > date_part('epoch', clock_timestamp()) * 1e6)
    ) AS sends;
    IF NOT is_same THEN
        RAISE unique_violation USING MESSAGE = 'KEY_CONFLICT: This conversation already has a send '
            || 'with this key and other input. Use a new key.';
    END IF;
    IF is_new AND NOT is_known AND last_place - first_place + 1 + coalesce(
        (SELECT a.queued FROM $schema.agents a WHERE a.agent = its_agent), 0) >= $capacity
    THEN
        RAISE program_limit_exceeded USING MESSAGE = 'MAILBOX_FULL: The inbox of this conversation '
            || 'is full ($capacity messages). Send later, or add workers.';
    END IF;

    PERFORM pg_notify('$channel', '$ring');
    RETURN its_handle;
END
$$body$$;

REVOKE ALL ON FUNCTION send, retinue_escaped FROM PUBLIC;
