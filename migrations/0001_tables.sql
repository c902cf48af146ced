-- The ledger's tables, and the small functions that say what their rows mean.

-- A function, because PostgreSQL parses a CHECK's expression anew for every statement.
CREATE FUNCTION idempotency.lease_fits(state text, lease_until timestamptz) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN CASE WHEN lease_until IS NULL THEN state IN ('done', 'queued', 'discarded')
                ELSE state IN ('running', 'unknown') END;
END $$;

CREATE TABLE idempotency.records (
    created_at   timestamptz NOT NULL,
    finished_at  timestamptz,
    expires_at   timestamptz NOT NULL,
    lease_until  timestamptz,
    owner        uuid NOT NULL,  -- Fences every later write. For a message, also its id.
    size         bigint,         -- Of the stored body; NULL when none is kept.
    attempts     integer NOT NULL DEFAULT 1,
    status       smallint,
    format       smallint NOT NULL DEFAULT 1,  -- Of fingerprint, headers and body.
    key          text COLLATE "C" NOT NULL,
    organization text COLLATE "C" NOT NULL,  -- Empty for webhooks, queues and steps.
    caller       text COLLATE "C" NOT NULL,  -- Starts with its kind, so layers never collide.
    state        text NOT NULL,
    fingerprint  bytea,
    twin         bytea,
    request_id   text,
    method       text,
    path         text,
    last_error   text,
    headers      bytea,  -- Of the stored answer, or of the message to deliver.
    body         bytea,  -- NULL while `size` is set: the body is in `parts`.
    -- `key` leads every unique index: operators search by it, and Citus can distribute by it.
    PRIMARY KEY (key, organization, caller),
    CONSTRAINT a_lease_only_while_unsettled CHECK (idempotency.lease_fits(state, lease_until))
);
CREATE UNIQUE INDEX records_twin ON idempotency.records (key, twin) WHERE twin IS NOT NULL;
CREATE INDEX records_expiry ON idempotency.records (expires_at) WHERE expires_at < 'infinity';
CREATE INDEX records_unsettled ON idempotency.records (lease_until) WHERE lease_until IS NOT NULL;

CREATE TABLE idempotency.parts (
    key          text COLLATE "C" NOT NULL,
    organization text COLLATE "C" NOT NULL,
    caller       text COLLATE "C" NOT NULL,
    owner        uuid NOT NULL,
    start        bigint NOT NULL,
    data         bytea NOT NULL,
    PRIMARY KEY (key, organization, caller, owner, start),
    FOREIGN KEY (key, organization, caller) REFERENCES idempotency.records ON DELETE CASCADE
);

-- Compressing a body would cost more than everything else that a request does.
ALTER TABLE idempotency.records ALTER body SET STORAGE EXTERNAL;
ALTER TABLE idempotency.parts ALTER data SET STORAGE EXTERNAL;

-- What is still to be delivered. The payload stays in the record, so these rows are small.
CREATE TABLE idempotency.messages (
    id        uuid PRIMARY KEY,
    due_at    timestamptz,  -- During an attempt, the end of its lease. NULL for a dead letter.
    owner     uuid,         -- Of the attempt under way.
    retention interval NOT NULL,
    queued_at timestamptz NOT NULL,  -- When it first fell due.
    attempts  integer NOT NULL DEFAULT 0,
    key       text COLLATE "C" NOT NULL,
    caller    text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX messages_due ON idempotency.messages (caller, due_at);

CREATE FUNCTION idempotency.record_state(state text, lease_until timestamptz) RETURNS text
LANGUAGE sql AS $$
    SELECT CASE WHEN lease_until <= clock_timestamp() THEN 'unknown' ELSE state END
$$;

CREATE FUNCTION idempotency.message_state(due_at timestamptz, owner uuid) RETURNS text
LANGUAGE sql AS $$
    SELECT CASE WHEN due_at IS NULL THEN 'dead'
                WHEN owner IS NOT NULL AND due_at > clock_timestamp() THEN 'running'
                ELSE 'pending' END
$$;

-- A key never expires while its first attempt runs.
CREATE FUNCTION idempotency.expired(expires_at timestamptz, lease_until timestamptz)
RETURNS boolean LANGUAGE sql AS $$
    SELECT greatest(expires_at, lease_until) <= clock_timestamp()
$$;

-- A long transaction holds this lock on a record that it writes. Batches only try the shared
-- form, so they skip that record instead of stalling all their other rows behind it.
CREATE FUNCTION idempotency.lock_id(key text, caller text) RETURNS bigint
LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(caller || E'\n' || key, 0)
$$;

CREATE FUNCTION idempotency.unlocked(key text, organization text, caller text) RETURNS boolean
LANGUAGE sql AS $$
    SELECT CASE WHEN organization <> '' THEN true
                ELSE pg_try_advisory_xact_lock_shared(idempotency.lock_id(key, caller)) END
$$;

-- A claim that a crash or a failover could forget would run twice, whatever the server's default.
CREATE FUNCTION idempotency.commit_durably() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
                THEN set_config('synchronous_commit', 'on', true) END
$$;

-- A row can be visible before the standby has it: after a restart, or a cancelled commit. Locking
-- it is a write, so this transaction's commit waits until the standby has all that came before.
CREATE FUNCTION idempotency.await_standby(k text, o text, c text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('synchronous_standby_names') <> '' THEN
        PERFORM FROM idempotency.records
        WHERE key = k AND organization = o AND caller = c FOR KEY SHARE;
    END IF;
END $$;
