"""Group commit, large bodies, locks and plans."""

import asyncio
import random

import asyncpg
import pytest

from gateway.errors import Problem
from gateway.store.batcher import MOST_ROWS
from gateway.store.database import Unavailable
from gateway.store.ledger import Lease
from gateway.store.purge import purge
from gateway.store.records import INLINE, PART, Settlement
from tests.support import eventually
from tests.support.ledger import Bytes, claim, count, open_ledger


@pytest.fixture
async def ledger(database):
    async with open_ledger(database) as ledger:
        yield ledger


async def read(ledger, found):
    parts = ledger.body(claim()[:3], found.owner, found.size, found.body)
    return b"".join([part async for part in parts])


async def test_claims_that_arrive_together_share_commits_and_get_their_own_results(ledger, sql):
    claims = [claim(f"key-{number}") for number in range(2 * MOST_ROWS + 1)]
    random.Random(0).shuffle(claims)
    results = await asyncio.gather(*map(ledger.claim, claims))
    assert [found.owner.replace("-", "") for found in results] == [it.owner for it in claims]
    assert await sql.fetchval("SELECT count(DISTINCT xmin::text) FROM idempotency.records") == 3


async def test_a_caller_that_gives_up_does_not_disturb_its_batch(ledger):
    leaving, staying = (asyncio.create_task(ledger.claim(claim(key))) for key in "ab")
    await asyncio.sleep(0)
    leaving.cancel()
    assert (await staying).state == "claimed"


async def test_competing_batches_give_each_key_to_one_owner(ledger, database, sql):
    keys = [f"key-{number}" for number in range(300)]

    async def compete(seed):
        async with open_ledger(database) as rival:
            order = random.Random(seed).sample(2 * keys, 2 * len(keys))
            results = await asyncio.gather(*(rival.acquire(claim(key)) for key in order))
        return [key for key, it in zip(order, results, strict=True) if isinstance(it, Lease)]

    won = await asyncio.gather(*map(compete, range(4)))
    assert sorted(key for some in won for key in some) == sorted(keys)


async def test_a_repeat_writes_and_locks_nothing(ledger, sql):
    await (await ledger.acquire(claim())).complete(201, b"", Bytes(b"answer"))
    async with sql.transaction():
        [found] = await sql.fetch("SELECT * FROM idempotency.claim_all($1)", [claim()])
        assert found["body"] == b"answer"
        assert await sql.fetchval("SELECT pg_current_xact_id_if_assigned()") is None


async def test_a_stalled_transaction_holds_up_only_its_own_keys(ledger, sql):
    async with sql.transaction():
        await sql.fetch("SELECT * FROM idempotency.claim_all($1)", [claim("b")])
        results = await asyncio.gather(*(ledger.claim(claim(key)) for key in "abc"))
    assert [found.state for found in results] == ["claimed", "busy", "claimed"]


async def test_a_locked_table_is_an_outage_and_not_a_busy_key(ledger, sql):
    ledger.database.timeout = 0.5
    async with sql.transaction():
        await sql.execute("LOCK idempotency.records")
        with pytest.raises(Unavailable):
            await ledger.claim(claim())


async def test_a_body_comes_back_whole_on_either_side_of_each_boundary(ledger, sql):
    for size, parts in (0, 0), (INLINE, 0), (INLINE + 1, 1), (PART, 1), (2 * PART + 1, 3):
        data = random.Random(size).randbytes(size)
        await (await ledger.acquire(claim())).complete(200, b"\0\xe9", Bytes(data))
        found = await ledger.claim(claim())
        assert (found.headers, await read(ledger, found)) == (b"\0\xe9", data)
        assert await count(sql, "parts") == parts
        await sql.execute("DELETE FROM idempotency.records")


async def test_a_former_owner_leaves_no_parts_in_a_newer_claim(ledger, sql):
    former = await ledger.acquire(claim(lease=0))
    newer = await ledger.acquire(claim(rerun=True))
    await former.complete(200, b"", Bytes(b"f" * 2 * PART))
    assert await count(sql, "parts") == 0
    await newer.complete(200, b"", Bytes(b"n" * PART))
    assert await read(ledger, await ledger.claim(claim())) == b"n" * PART


async def test_a_replay_never_continues_with_the_parts_of_a_later_operation(ledger, sql):
    await (await ledger.acquire(claim())).complete(200, b"", Bytes(b"1" * 2 * PART))
    found = await ledger.claim(claim())
    await sql.execute("UPDATE idempotency.records SET expires_at = now()")
    await (await ledger.acquire(claim())).complete(200, b"", Bytes(b"2" * 2 * PART))
    with pytest.raises(Problem, match="has just gone"):
        await read(ledger, found)


async def test_a_ledger_that_has_closed_starts_no_work(ledger, sql):
    await ledger.close()
    with pytest.raises(Unavailable):
        await ledger.acquire(claim())
    assert await count(sql, "records") == 0


async def test_nothing_polls_for_long_once_nobody_waits(ledger):
    await ledger.acquire(claim())
    before = asyncio.all_tasks()
    assert (await ledger.claim(claim(), wait=0.05)).state == "running"
    await eventually(lambda: asyncio.all_tasks() <= before)


async def test_plans_made_on_empty_tables_stay_look_ups_when_they_grow(ledger, sql):
    async def use(prefix):
        for number in range(8):  # The server keeps a plan from its sixth use on.
            key = f"{prefix}-{number}"
            first = claim(key, lease=0, twin=b"twin")
            await ledger.claim(first)
            await ledger.claim(claim(key, caller="credential:2", twin=b"twin"), wait=0.001)
            await ledger.database.fetch("SELECT idempotency.running_all($1)", [first[:3]])
            second = claim(key, rerun=True)
            await ledger.claim(second)
            for action in "renew", "unknown", "release":
                assert await ledger.settle(Settlement(*second[:4], action, lease=60))
            lease = await ledger.acquire(last := claim(key, ttl=0))
            for _ in range(2):
                await lease.complete(200, b"", Bytes(bytes(INLINE + 1)))
            await anext(ledger.body(last[:3], last.owner, 1, None))
            await purge(ledger.database)

    async def entries_read():
        await ledger.database.fetch("SELECT pg_stat_force_next_flush()")
        return await ledger.database.value("""
            SELECT sum(pg_stat_get_tuples_returned(oid)) FROM pg_class
            WHERE relnamespace = 'idempotency'::regnamespace""")

    if sql.get_server_version() < (15,):
        pytest.skip("statistics cannot be flushed before PostgreSQL 15")
    await sql.execute("ALTER TABLE idempotency.records SET (autovacuum_enabled = off)")
    await sql.execute("ALTER TABLE idempotency.parts SET (autovacuum_enabled = off)")
    await sql.execute("VACUUM ANALYZE idempotency.records, idempotency.parts")
    await use("empty")
    rows = 5000
    await sql.execute(f"""
        INSERT INTO idempotency.records (
            key, organization, caller, owner, state, twin, created_at, expires_at, lease_until)
        SELECT n, 'acme', 'credential:1', gen_random_uuid(), 'running', 'twin',
               now(), now() + '1 h', now() + '1 h' FROM generate_series(1, {rows}) n;
        INSERT INTO idempotency.parts
        SELECT key, organization, caller, owner, 0, '' FROM idempotency.records;
        SELECT pg_stat_force_next_flush()""")
    before = await entries_read()
    await use("grown")
    assert 0 < await entries_read() - before < rows


async def test_a_locked_record_holds_up_only_its_own_settlement(ledger, sql):
    locked, free = [await ledger.acquire(claim(key)) for key in "ab"]

    async with sql.transaction():
        await sql.execute("SELECT FROM idempotency.records WHERE key = 'a' FOR UPDATE")
        waiting = asyncio.create_task(locked.complete(201, b"", Bytes(b"a")))
        await asyncio.create_task(free.complete(201, b"", Bytes(b"b")))
        assert free.pending is None
        assert (await ledger.claim(claim("b"))).body == b"b"

    await waiting
    await locked.persist()
    assert (await ledger.claim(claim("a"))).body == b"a"


@pytest.mark.parametrize(
    "change", ["state = 'done'", "lease_until = NULL", "state = 'new', lease_until = NULL"]
)
async def test_the_table_refuses_a_state_that_does_not_fit_its_lease(ledger, sql, change):
    await ledger.claim(claim())
    with pytest.raises(asyncpg.CheckViolationError):
        await sql.execute(f"UPDATE idempotency.records SET {change}")
