-- The ledger's state machine: one record for each operation, in every layer.
--
--                  claim                  done
--   (no record) ─────────▶ running ─────────────────▶ done ──▶ expired, purged
--        ▲                  │   │                       ▲
--        └──── release ─────┘   └─ lease lapses, or ─▶ unknown ─ late answer, or operator
--                                  no whole answer
--
-- An inbox event or a job is claimed straight into `queued`, and becomes `done` or `discarded`.
--
-- Functions that the gateway calls carry their own planner settings. A plan made while a table
-- is empty would otherwise stick, and settings on a function also work behind PgBouncer.

CREATE TYPE idempotency.claim AS (
    key text, organization text, caller text, owner uuid,
    ttl float8,     -- Seconds; NULL never expires.
    lease float8,   -- Seconds.
    rerun boolean,  -- Take over a record whose outcome is unknown.
    fingerprint bytea, twin bytea, request_id text, method text, path text,
    due_in float8,  -- Set for a message, which the last three members make up.
    size bigint, headers bytea, body bytea
);

-- `state` is `claimed`, `busy` (a long transaction holds the record), or that of what was found.
CREATE TYPE idempotency.found AS (
    state text, twin boolean, queued boolean, owner text, fingerprint bytea, request_id text,
    status smallint, size bigint, headers bytea, body bytea
);

CREATE FUNCTION idempotency.claim_one(c idempotency.claim) RETURNS idempotency.found
LANGUAGE plpgsql AS $$
DECLARE
    r idempotency.records;
    answer idempotency.found;
    attempt integer := 1;
    moment timestamptz;
BEGIN
    -- Go round again when another transaction changes the record between two statements.
    FOR round IN 1..8 LOOP
        -- Read first, so that a repeat writes and locks nothing.
        SELECT * INTO r FROM idempotency.records
        WHERE key = c.key AND organization = c.organization AND caller = c.caller;
        IF r.key IS NULL AND c.twin IS NOT NULL AND round > 1 THEN
            SELECT * INTO r FROM idempotency.records WHERE key = c.key AND twin = c.twin;
        END IF;

        IF r.key IS NOT NULL THEN
            answer.state := idempotency.record_state(r.state, r.lease_until);
            answer.twin := r.caller <> c.caller;
            IF idempotency.expired(r.expires_at, r.lease_until) THEN
                attempt := 1;
            ELSIF answer.state = 'unknown' AND c.rerun AND NOT answer.twin
                  AND r.fingerprint IS NOT DISTINCT FROM c.fingerprint THEN
                attempt := r.attempts + 1;
            ELSIF r.state = 'queued' THEN
                -- The sender is about to be told that it need not send this message again.
                PERFORM idempotency.await_standby(r.key, r.organization, r.caller);
                SELECT idempotency.message_state(due_at, owner) INTO answer.state
                FROM idempotency.messages WHERE id = r.owner;
                RETURN (coalesce(answer.state, 'done'), false, true, r.owner::text,
                        NULL, r.request_id, NULL, NULL, NULL, NULL)::idempotency.found;
            ELSE
                RETURN (answer.state, answer.twin, false, r.owner::text, r.fingerprint,
                        r.request_id, r.status, r.size, r.headers, r.body)::idempotency.found;
            END IF;
        END IF;

        EXIT WHEN NOT idempotency.unlocked(c.key, c.organization, c.caller);

        IF r.key IS NOT NULL THEN
            -- Only the very row that was judged: a renewal or a late answer may have come since.
            DELETE FROM idempotency.records
            WHERE key = r.key AND organization = r.organization AND caller = r.caller
              AND owner = r.owner AND lease_until IS NOT DISTINCT FROM r.lease_until;
            CONTINUE WHEN NOT FOUND;
        END IF;

        moment := clock_timestamp();
        INSERT INTO idempotency.records (
            key, organization, caller, owner, attempts, created_at, state, lease_until, expires_at,
            fingerprint, twin, request_id, method, path, size, headers, body)
        VALUES (
            c.key, c.organization, c.caller, c.owner, attempt, moment,
            CASE WHEN c.due_in IS NULL THEN 'running' ELSE 'queued' END,
            CASE WHEN c.due_in IS NULL THEN moment + c.lease * interval '1 s' END,
            CASE WHEN c.due_in IS NULL AND c.ttl IS NOT NULL
                 THEN moment + c.ttl * interval '1 s' ELSE 'infinity' END,
            c.fingerprint, c.twin, c.request_id, c.method, c.path, c.size, c.headers, c.body)
        ON CONFLICT DO NOTHING;
        CONTINUE WHEN NOT FOUND;

        IF c.due_in IS NOT NULL THEN
            moment := moment + c.due_in * interval '1 s';
            INSERT INTO idempotency.messages (id, key, caller, queued_at, due_at, retention)
            VALUES (c.owner, c.key, c.caller, moment, moment, c.ttl * interval '1 s');
        END IF;
        answer.state := 'claimed';
        answer.owner := c.owner;
        RETURN answer;
    END LOOP;
    answer.state := 'busy';
    RETURN answer;
END $$;

-- Batches arrive sorted by key and are worked through with single-row statements: every
-- transaction then locks rows in the same order, and a loser sees the winner's row.
CREATE FUNCTION idempotency.claim_all(claims idempotency.claim[]) RETURNS SETOF idempotency.found
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '250ms' AS $$
DECLARE
    c idempotency.claim;
BEGIN
    PERFORM idempotency.commit_durably();
    FOREACH c IN ARRAY claims LOOP
        RETURN NEXT idempotency.claim_one(c);
    END LOOP;
END $$;

-- For a batch that met a lock, such as that of a gateway frozen in the middle of its own batch.
-- Only the locked keys are `busy`. It is slower, as each row takes a subtransaction.
CREATE FUNCTION idempotency.claim_around_locks(claims idempotency.claim[])
RETURNS SETOF idempotency.found
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '10ms' AS $$
DECLARE
    c idempotency.claim;
    answer idempotency.found;
BEGIN
    PERFORM idempotency.commit_durably();
    LOCK idempotency.records IN ROW EXCLUSIVE MODE;  -- A locked table is an outage instead.
    FOREACH c IN ARRAY claims LOOP
        BEGIN
            answer := idempotency.claim_one(c);
        EXCEPTION WHEN lock_not_available THEN
            answer := NULL;
            answer.state := 'busy';
        END;
        RETURN NEXT answer;
    END LOOP;
END $$;

CREATE TYPE idempotency.settlement AS (
    key text, organization text, caller text, owner uuid,
    action text,  -- done, release, unknown or renew
    status smallint, size bigint, headers bytea, body bytea, error text, lease float8
);

-- For each row, whether its owner still held the record and the change took effect.
CREATE FUNCTION idempotency.settle_all(settlements idempotency.settlement[]) RETURNS SETOF boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '250ms' AS $$
DECLARE
    s idempotency.settlement;
BEGIN
    PERFORM idempotency.commit_durably();
    FOREACH s IN ARRAY settlements LOOP
        -- No statement tests `lease_until`: that would let a stale plan use its partial index.
        CASE s.action
        WHEN 'done' THEN
            UPDATE idempotency.records
            SET state = 'done', lease_until = NULL, finished_at = clock_timestamp(),
                status = s.status, size = s.size, headers = s.headers, body = s.body,
                -- A forged token that the upstream refused must not block its twin.
                twin = CASE WHEN s.status < 400 THEN twin END
            WHERE key = s.key AND organization = s.organization AND caller = s.caller
              AND owner = s.owner AND state <> 'done';
            IF NOT FOUND THEN  -- Saying it again succeeds, and changes nothing.
                PERFORM idempotency.await_standby(s.key, s.organization, s.caller);
                PERFORM FROM idempotency.records
                WHERE key = s.key AND organization = s.organization AND caller = s.caller
                  AND owner = s.owner;
            END IF;
        WHEN 'release' THEN
            DELETE FROM idempotency.records
            WHERE key = s.key AND organization = s.organization AND caller = s.caller
              AND owner = s.owner AND state <> 'done'
              AND NOT (attempts > 1 AND starts_with(caller, 'step:'));
            -- A run that took a step over cannot speak for the run before it, and the step's next
            -- caller may be one that holds on an unknown outcome.
            IF NOT FOUND THEN
                UPDATE idempotency.records SET state = 'unknown', lease_until = clock_timestamp()
                WHERE key = s.key AND organization = s.organization AND caller = s.caller
                  AND owner = s.owner AND state <> 'done';
            END IF;
        WHEN 'unknown' THEN
            UPDATE idempotency.records
            SET state = 'unknown', lease_until = clock_timestamp(), last_error = s.error
            WHERE key = s.key AND organization = s.organization AND caller = s.caller
              AND owner = s.owner AND state <> 'done';
        WHEN 'renew' THEN
            UPDATE idempotency.records
            SET lease_until = clock_timestamp() + s.lease * interval '1 s'
            WHERE key = s.key AND organization = s.organization AND caller = s.caller
              AND owner = s.owner AND state = 'running';
        END CASE;
        RETURN NEXT FOUND;
    END LOOP;
END $$;

-- Like `claim_around_locks`: NULL for a locked record, and the others are settled.
CREATE FUNCTION idempotency.settle_around_locks(settlements idempotency.settlement[])
RETURNS SETOF boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '10ms' AS $$
DECLARE
    s idempotency.settlement;
BEGIN
    LOCK idempotency.records IN ROW EXCLUSIVE MODE;
    FOREACH s IN ARRAY settlements LOOP
        BEGIN
            PERFORM FROM idempotency.records
            WHERE key = s.key AND organization = s.organization AND caller = s.caller FOR UPDATE;
            RETURN QUERY SELECT * FROM idempotency.settle_all(ARRAY[s]);
        EXCEPTION WHEN lock_not_available THEN
            RETURN NEXT NULL;
        END;
    END LOOP;
END $$;

CREATE TYPE idempotency.identity AS (key text, organization text, caller text);

CREATE FUNCTION idempotency.running_all(identities idempotency.identity[]) RETURNS SETOF boolean
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    i idempotency.identity;
BEGIN
    FOREACH i IN ARRAY identities LOOP
        PERFORM FROM idempotency.records
        WHERE key = i.key AND organization = i.organization AND caller = i.caller
          AND idempotency.record_state(state, lease_until) = 'running';
        RETURN NEXT FOUND;
    END LOOP;
END $$;

CREATE FUNCTION idempotency.put_part(
    i idempotency.identity, token uuid, start bigint, data bytea
) RETURNS void LANGUAGE sql SET enable_seqscan = off SET jit = off SET lock_timeout = '1s' AS $$
    SELECT idempotency.commit_durably();
    INSERT INTO idempotency.parts
    SELECT key, organization, caller, owner, start, data FROM idempotency.records
    WHERE key = i.key AND organization = i.organization AND caller = i.caller
      AND owner = token AND state <> 'done' FOR KEY SHARE
    ON CONFLICT DO NOTHING
$$;

CREATE FUNCTION idempotency.get_part(i idempotency.identity, token uuid, at bigint) RETURNS bytea
LANGUAGE sql SET enable_seqscan = off SET jit = off AS $$
    SELECT data FROM idempotency.parts
    WHERE key = i.key AND organization = i.organization AND caller = i.caller
      AND owner = token AND start = at
$$;

-- Deletes up to `most` expired records, and about 64 MiB; `more` says that it hit either bound.
-- `reached` is the last expiry seen: the next call starts there, past the index entries of what
-- is already deleted.
CREATE FUNCTION idempotency.purge(
    most integer, since timestamptz, OUT purged integer, OUT reached timestamptz, OUT more boolean
) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '100ms' AS $$
DECLARE
    seen integer := 0;
    bytes bigint := 0;
    r record;
BEGIN
    purged := 0;
    reached := since;
    more := false;
    -- One purge at a time is enough, and two would go through the same records.
    IF NOT pg_try_advisory_xact_lock(idempotency.lock_id('purge', '')) THEN
        RETURN;
    END IF;
    -- It skips what is locked, so it needs no order of keys. With `ctid` it does not read the
    -- primary key's index either, whose scattered pages would crowd those of requests out.
    FOR r IN
        SELECT ctid, key, organization, caller, expires_at, size FROM idempotency.records
        WHERE expires_at BETWEEN coalesce(since, '-infinity') AND now()
          AND expires_at < 'infinity' AND coalesce(lease_until, now()) <= now()
        ORDER BY expires_at LIMIT most
    LOOP
        EXIT WHEN more;
        seen := seen + 1;
        reached := r.expires_at;
        more := seen = most;
        CONTINUE WHEN NOT idempotency.unlocked(r.key, r.organization, r.caller);
        -- Only the very row that was found: the key may have started a new operation since.
        PERFORM FROM idempotency.records
        WHERE ctid = r.ctid AND key = r.key AND idempotency.expired(expires_at, lease_until)
        FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        DELETE FROM idempotency.records WHERE ctid = r.ctid AND key = r.key;
        purged := purged + 1;
        bytes := bytes + coalesce(r.size, 0);
        more := more OR bytes >= 64 * 1024 * 1024;
    END LOOP;
END $$;
