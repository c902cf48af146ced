"""idemkit on PostgreSQL around an in-process handler. Arguments: port, database URL, `tuned`.

It runs on uvloop and httptools, with no framework and no access log. With `tuned`, its pool has the
best size found and runs no reset query when a connection goes back; otherwise it has its defaults.
"""

import asyncio
import os
import sys
from functools import cache

import uvicorn
from idemkit import HttpConfig, IdempotencyMiddleware, PostgresBackend
from idemkit.backends.postgres import init_pg

from bench import ANSWER, MIB
from bench.peers import no_reset

TUNED = {"min_size": 10, "max_size": 10, "reset": no_reset}  # no slower than 4, 20 or 40 on 2 cores
runs = 0


@cache
def answer(path: str) -> bytes:
    """Like the upstream, it answers /files/N with N bytes."""
    return os.urandom(int(path.removeprefix("/files/"))) if path.startswith("/files/") else ANSWER


async def handler(scope, receive, send):
    global runs
    while (await receive()).get("more_body"):
        pass
    if scope["method"] == "POST":
        runs += 1
        status, body = 201, answer(scope["path"])
    else:
        status, body = 200, b"%d" % runs
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    port, url, *tuned = sys.argv[1:]
    asyncio.run(init_pg(url))
    app = IdempotencyMiddleware(
        handler,
        backend=PostgresBackend.from_url(url, **(TUNED if tuned else {})),
        config=HttpConfig(
            scope=lambda request: request.headers["authorization"],
            max_request_body_bytes=256 * MIB,  # above its limit, a request goes unprotected
            max_body_bytes=64 * MIB,
        ),
    )
    uvicorn.run(
        app,
        host="127.0.0.1",
        port=int(port),
        loop="uvloop",
        http="httptools",
        lifespan="off",
        access_log=False,
        proxy_headers=False,
        log_level="warning",
    )
