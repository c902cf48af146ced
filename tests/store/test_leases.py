"""A claim lasts as long as its owner lives, and its loss never means a second run by default."""

import asyncio
import signal

import aiohttp
import pytest

from tests.support import eventually
from tests.support.ledger import in_states

IN_PROGRESS, UNKNOWN = (409, "idempotency_in_progress"), (409, "idempotency_outcome_unknown")


async def lose_the_owner(owner, upstream, sql, number):
    """Signal the gateway while the upstream works, and return its client once the lease lapses."""
    upstream.gate.clear()
    first = asyncio.create_task(owner.post())
    await eventually(lambda: upstream.runs)
    owner.process.send_signal(number)
    await eventually(lambda: in_states(sql, {"key-1": "unknown"}))
    upstream.gate.set()
    return first


async def test_a_slow_upstream_keeps_its_claim_past_the_lease_and_the_ttl(serve, upstream, sql):
    owner = await serve(lease="2s", defaults={"ttl": "1ms"})
    other = await serve(defaults={"on_unknown": "rerun"})
    upstream.gate.clear()
    first = asyncio.create_task(owner.post())
    await eventually(lambda: upstream.runs)
    while await sql.fetchval("SELECT now() < created_at + '4 s' FROM idempotency.records"):
        assert (await other.post()).error == IN_PROGRESS
        await asyncio.sleep(0.1)
    upstream.gate.set()
    assert (await first).status == 201
    assert len(upstream.runs) == 1


async def test_a_killed_owners_key_is_held_as_unknown(spawn, serve, upstream, sql):
    first = await lose_the_owner(await spawn(lease="300ms"), upstream, sql, signal.SIGKILL)
    with pytest.raises(aiohttp.ClientError):
        await first
    other = await serve()
    retry = await other.post()
    assert (retry.error, retry.headers["X-Should-Retry"]) == (UNKNOWN, "false")
    assert (await other.post(body=b"other")).error == (409, "idempotency_mismatch")
    assert len(upstream.runs) == 1


async def test_a_paused_owners_late_answer_settles_the_key(spawn, serve, upstream, sql):
    owner, other = await spawn(lease="300ms"), await serve()
    first = await lose_the_owner(owner, upstream, sql, signal.SIGSTOP)
    assert (await other.post()).error == UNKNOWN
    owner.process.send_signal(signal.SIGCONT)
    assert (await first).json == {"run": 1}
    retry = await other.post()
    assert (retry.replayed, retry.json, len(upstream.runs)) == (True, {"run": 1}, 1)


async def test_after_a_rerun_the_former_owner_cannot_overwrite(spawn, serve, upstream, sql):
    owner, other = await spawn(lease="300ms"), await serve(defaults={"on_unknown": "rerun"})
    first = await lose_the_owner(owner, upstream, sql, signal.SIGSTOP)
    assert (await other.post(body=b"other")).error == (409, "idempotency_mismatch")
    upstream.gate.clear()
    reruns = asyncio.gather(*(other.post() for _ in range(10)))
    await eventually(lambda: len(upstream.runs) == 2)
    owner.process.send_signal(signal.SIGCONT)
    assert (await first).json == {"run": 1}
    assert (await owner.post()).error == IN_PROGRESS
    upstream.gate.set()
    await reruns
    assert ((await owner.post()).json, len(upstream.runs)) == ({"run": 2}, 2)
    await eventually(lambda: "the key has changed hands" in owner.output.read_text())
