"""Shadow mode forwards everything, and only counts."""

from tests.support.relay import Relay


async def test_shadow_forwards_everything_and_counts_what_enforce_would_do(spawn, serve, upstream):
    shadow = await spawn(defaults={"mode": "shadow", "max_request_body": "200KiB"})
    large = b"x" * 900_000

    async def chunked():
        yield large

    requests = [{}, {}, {"body": b"other"}, {"key": ""}, {"caller": None}, {"key": None}]
    requests += [{"key": "big", "body": large}, {"key": "big", "body": chunked()}]
    answers = [await shadow.post(**request) for request in requests]
    upstream.answer(500)
    await shadow.post("fails")

    assert [answer.json["run"] for answer in answers] == list(range(1, 9))
    assert upstream.runs[6].body == upstream.runs[7].body == large
    would = {"executed": 1, "replayed": 1, "mismatch": 1, "rejected": 4, "passed": 1, "released": 1}
    for outcome, count in would.items():
        assert await shadow.metric("gateway_shadow_requests_total", outcome=outcome) == count
    assert await shadow.metric("gateway_requests_total", outcome="passed") == 9
    upstream.handler = None
    assert (await (await serve()).post()).json == {"run": 10}


async def test_shadow_ignores_a_database_outage(serve, upstream, postgres, database):
    async with Relay(postgres.port) as relay:
        gateway = await serve(
            database=database.replace(str(postgres.port), str(relay.port)),
            database_timeout="1s",
            defaults={"mode": "shadow"},
        )
        relay.freeze()
        assert [(await gateway.post()).status for _ in range(3)] == [201] * 3
        relay.cut()
