"""Sets the demo up: a real gateway in this process, in front of an upstream that can be killed."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import asyncpg

from gateway.cli.demo.story import Stage
from gateway.server import start
from gateway.server.worker import Worker
from gateway.settings.load import load
from gateway.settings.model import Settings

SETTINGS = Path(__file__).with_name("shop.yaml")


class _Upstream:
    """The demo keeps the listening socket, so a request waits for the next process to take it."""

    def __init__(self, listener: socket.socket, variables: dict[str, str]) -> None:
        self._listener = listener
        self._variables = variables
        self._start()

    def kill(self) -> None:
        with self._process:
            self._process.kill()

    async def crash(self) -> None:
        self.kill()
        self._start()

    def _start(self) -> None:
        descriptor = self._listener.fileno()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gateway.cli.demo.upstream", str(descriptor)],
            stdin=subprocess.PIPE,
            env=os.environ | self._variables,
            pass_fds=[descriptor],
            start_new_session=True,  # Ctrl-C is for the demo, which stops things in order.
        )


@asynccontextmanager
async def staged(database_url: str) -> AsyncIterator[Stage]:
    """No setting comes from the user's environment, which may name a real database."""
    async with AsyncExitStack() as stack:
        upstream, public, admin = sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)
        ]
        upstream_url, url, admin_url = (f"http://127.0.0.1:{it.getsockname()[1]}" for it in sockets)
        admin_token, app_token, secret = (secrets.token_hex(16) for _ in range(3))
        os.environ.update(PROVIDER_SECRET=secret, BROKER_SECRET=secret)  # The file names them.
        given = {"upstream": upstream_url, "admin_token": admin_token, "app_token": app_token}
        settings = load(Settings, SETTINGS, given | {"drain": "0s"})

        variables = {
            "GATEWAY_DATABASE_URL": database_url,
            "GATEWAY_ADMIN_URL": admin_url,
            "GATEWAY_APP_TOKEN": app_token,
        }
        shop = _Upstream(upstream, variables)
        stack.callback(shop.kill)

        await start.prepare(settings, database_url)
        stop = asyncio.Event()
        serving = asyncio.create_task(Worker(settings, database_url).serve((public, admin), stop))
        stack.push_async_callback(lambda: serving)
        stack.callback(stop.set)

        database = await asyncpg.create_pool(database_url, min_size=1)
        stack.callback(database.terminate)
        session = await stack.enter_async_context(aiohttp.ClientSession())
        yield Stage(session, url, admin_url, admin_token, secret, database, shop.crash)
