"""One HTTP request, from its body to the end of its answer, whatever its client does meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tilework.server.metrics import Metrics
from tilework.server.options import ServerOptions
from tilework.server.refusals import Refusal, as_refusal

# As nginx records a client that left before its answer ended.
_CLIENT_LEFT = 499
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Exchange:
    def __init__(self, options: ServerOptions, scope: Scope, receive: Receive, send: Send) -> None:
        self.arrival = time.perf_counter()
        self.body = b""
        # That of the whole answer, so a stream's may differ from the one in its heading.
        self.status = _CLIENT_LEFT
        self._options, self._scope, self._receive, self._send = options, scope, receive, send
        self._is_streaming = False

    async def respond(self, response: Response) -> None:
        await response(self._scope, self._receive, self._write)
        self.status = response.status_code

    async def begin_stream(self) -> None:
        self._is_streaming = True
        await self._write(
            {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
        )

    async def send_events(self, events: Iterable[bytes], *, status: int | None = None) -> None:
        """With a status, these are the last."""
        body = b"".join(events)
        await self._write({"type": "http.response.body", "body": body, "more_body": not status})
        self.status = status or self.status

    async def run(self, answer: Callable[["Exchange"], Awaitable[None]]) -> None:
        """Read the body and `answer` it, unless the client leaves first."""
        with suppress(ClientDisconnect):
            try:
                await self._read_body()
                await self._while_connected(answer(self))
            except ClientDisconnect:
                raise
            except Exception as error:
                await self._refuse(as_refusal(error))

    async def _read_body(self) -> None:
        request, body = Request(self._scope, self._receive), bytearray()
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        try:
            async with asyncio.timeout(self._options.client_seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            seconds = self._options.client_seconds
            raise Refusal(408, f"The body took over {seconds:g} seconds. Send it again.") from None
        self.body = bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._options.max_request_bytes):
            raise Refusal(413, f"The body is over the limit of {limit:,} bytes. Send less.")

    async def _while_connected(self, answering: Awaitable[None]) -> None:
        # After the body, all that can be received is word that the client has gone.
        tasks = asyncio.ensure_future(answering), asyncio.ensure_future(self._receive())
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if tasks[0] in done:
            tasks[0].result()

    async def _refuse(self, refusal: Refusal) -> None:
        if self._is_streaming:
            await self.send_events([refusal.event(self._scope)], status=refusal.status)
        else:
            await self.respond(refusal.response(self._scope))

    async def _write(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._options.client_seconds):
                await self._send(message)
        except OSError as error:  # A timeout is one too.
            raise ClientDisconnect from error


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app, since a framework's handler does not hear of a disconnect until it returns."""

    path: str
    answer: Callable[[Exchange], Awaitable[None]]
    options: ServerOptions
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.options, scope, receive, send)
        try:
            await exchange.run(self.answer)
        finally:
            seconds = time.perf_counter() - exchange.arrival
            self.metrics.requests.labels(self.path, exchange.status).inc()
            self.metrics.request_seconds.labels(self.path).observe(seconds)
