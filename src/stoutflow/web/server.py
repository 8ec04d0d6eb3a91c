"""Listening on loopback."""

import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import uvicorn

from stoutflow.errors import InputError
from stoutflow.run.review import Review
from stoutflow.web.app import application
from stoutflow.web.guard import Access


@dataclass(frozen=True)
class Server:
    listener: socket.socket
    access: Access

    def run(self, review: Review) -> None:
        """Prints the page's address, and serves until it is told to stop."""
        review.get_snapshot()
        # No log of requests, since each holds the secret.
        config = uvicorn.Config(
            application(review, self.access),
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        local = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        for origin in filter(None, (local, self.access.origin)):
            print(f"{origin}/{self.access.secret}/", flush=True)
        print("Open that address in a browser, and keep it private. Ctrl-C stops.", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([self.listener])


@contextmanager
def listening(port: int, origin: str | None = None) -> Iterator[Server]:
    """Takes the port at once, so that a busy one is known before any log is read."""
    if origin and not re.fullmatch(
        r"https://[a-z\d.:\[\]-]+", origin := origin.lower().rstrip("/")
    ):
        raise InputError("--origin takes a TLS proxy's address, such as https://triage.example")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error}; choose another --port") from None
    with listener:
        yield Server(listener, Access(origin and origin.removesuffix(":443")))
