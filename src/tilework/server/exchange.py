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
from tilework.server.refusals import Refusal, as_refusal, stopping

# As nginx records a client that left before its answer ended.
_CLIENT_LEFT = 499
# How long a client has to take the news that the server is stopping.
_PARTING_SECONDS = 1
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
        self._loop, self._aborted = asyncio.get_running_loop(), asyncio.Event()

    def abort(self) -> None:
        """End it with a 503, whatever it is waiting for. Any thread may call this."""
        # The loop may have closed.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._aborted.set)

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
                await self._race(self._read_body())
                # After the body, all that can be received is word that the client has gone.
                await self._race(answer(self), self._receive())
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

    async def _race(self, work: Awaitable[None], *rivals: Awaitable[object]) -> None:
        """Do the work, unless a rival ends first or the exchange is aborted."""
        tasks = [asyncio.ensure_future(each) for each in (work, *rivals, self._aborted.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if tasks[0] in done:
            tasks[0].result()
        elif tasks[-1] in done:
            raise stopping()

    async def _refuse(self, refusal: Refusal) -> None:
        if self._is_streaming:
            await self.send_events([refusal.event(self._scope)], status=refusal.status)
        else:
            await self.respond(refusal.response(self._scope))

    async def _write(self, message: Message) -> None:
        seconds = _PARTING_SECONDS if self._aborted.is_set() else self._options.client_seconds
        try:
            async with asyncio.timeout(seconds):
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
    # Those that are under way, of all endpoints.
    exchanges: set[Exchange]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.exchanges.add(exchange := Exchange(self.options, scope, receive, send))
        try:
            await exchange.run(self.answer)
        finally:
            self.exchanges.remove(exchange)
            seconds = time.perf_counter() - exchange.arrival
            self.metrics.requests.labels(self.path, exchange.status).inc()
            self.metrics.request_seconds.labels(self.path).observe(seconds)
