"""The demo's upstream: the shop and the sample API, on a listening socket that it inherits."""

import os
import socket
import sys
import threading

from aiohttp import web

from gateway.cli import sample_api
from gateway.cli.demo import shop


def _end_with_the_demo() -> None:
    """Standard input closes when the demo ends, even by `kill -9`."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_demo, daemon=True).start()
    app = shop.application()
    app.add_routes(sample_api.routes())
    web.run_app(app, sock=socket.socket(fileno=int(sys.argv[1])), print=None)
