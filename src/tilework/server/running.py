"""A server's life: it listens, loads, answers, and drains when it is told to stop."""

import dataclasses
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from tilework.errors import ArgumentError
from tilework.llm import Embedder, Model
from tilework.llm.options import check_integer
from tilework.server.access import is_loopback
from tilework.server.app import route
from tilework.server.options import ServerOptions
from tilework.server.service import Service

_POLL_SECONDS = 0.1
# For the last answers to be written, once all generating has ended.
_FLUSH_SECONDS = 2
# Longer than clients keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 120


def serve(
    load: Callable[[], tuple[Model, Embedder | None]],
    options: ServerOptions,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    waives_key: bool = False,
    drain_seconds: float = 30.0,
    report: Callable[[str], None] = print,
) -> None:
    """Answer until SIGTERM or Ctrl-C. Only the main thread may call this.

    It listens before it calls `load`, so that a probe can tell a slow start from a dead process.
    """
    family, address = _resolve(host, check_integer("port", port, 0, 65535))
    if not drain_seconds >= 0:
        raise ArgumentError(f"drain_seconds is {drain_seconds!r}. Use a number from 0 up.")
    if not is_loopback(address[0]):
        if options.api_key is None and not waives_key:
            raise ArgumentError(
                f"Other machines can reach {address[0]}, so the server needs a key. "
                "Set TILEWORK_API_KEY, or pass --no-api-key to let anyone in."
            )
        options = dataclasses.replace(options, checks_host=False)

    service = Service(options)
    app = route(service)
    with _listen(family, address, options) as listener, in_background(app, listener) as thread:
        try:
            report(f"Listening on {_url(listener)}")
            model, embedder = load()
            with _counting_signals() as signals:
                service.open(model, embedder)
                report(_limits(model, options))
                _wait_until(lambda: bool(signals) or not thread.is_alive())
                service.is_draining, deadline = True, time.monotonic() + drain_seconds
                report(f"Finishing the open requests, for up to {drain_seconds:g} seconds")
                _wait_until(
                    lambda: service.is_idle or len(signals) > 1 or time.monotonic() > deadline
                )
        finally:
            service.abort()


@contextmanager
def in_background(app: ASGIApp, listener: socket.socket) -> Iterator[threading.Thread]:
    """Run an app on a thread of its own. No request is logged, since a URL can hold anything."""
    config = uvicorn.Config(
        app,
        # The parser that bounds the size of a heading.
        http="h11",
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join()


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ArgumentError(f"Cannot find the host {host!r}: {error}. Give an address.") from None
    # IPv4 first, since that is where most clients look for `localhost`.
    family, *_, address = min(found, key=lambda entry: entry[0])
    return family, (str(address[0]), port)


def _listen(
    family: socket.AddressFamily, address: tuple[str, int], options: ServerOptions
) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise ArgumentError(f"Cannot listen: {error.strerror}. Use another port or host.") from None
    # Connections inherit these. Without the first, an event can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Closing a connection waits for its client to read what was sent, perhaps for ever.
        milliseconds = int(1000 * options.client_seconds)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _limits(model: Model, options: ServerOptions) -> str:
    return (
        f"Ready with {options.name}: a context of {model.context:,} tokens, a KV cache of up to "
        f"{model.engine.most_tokens:,}, and {options.max_requests} requests at a time"
    )


@contextmanager
def _counting_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    before = {
        number: signal.signal(number, lambda number, frame: caught.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(_POLL_SECONDS)
