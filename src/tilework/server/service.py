"""Admits requests, and has threads do all that is slow, so that the event loop only moves bytes."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from tilework.errors import TileworkError
from tilework.llm import Completion, Embedder, Model
from tilework.llm.generation import Generation
from tilework.server.driver import Driver, Reply
from tilework.server.embeddings import Embeddings
from tilework.server.exchange import Exchange
from tilework.server.metrics import Metrics
from tilework.server.options import ServerOptions
from tilework.server.refusals import Refusal, json_response, stopping
from tilework.server.translation import Translation

# Bodies beyond this are tokenized one at a time: each takes long, and a hundred times its size.
_LARGE_BYTES = 100_000

_Result = TypeVar("_Result")


class _Loaded(NamedTuple):
    model: Model
    embedder: Embedder | None
    driver: Driver


@dataclass(eq=False)
class _Claim:
    """A request's share of the limits. It ends with the generating, not with the sending."""

    reply: Reply | None = None
    # The choices of one prompt share its pages.
    count: int = 1

    @property
    def places(self) -> int:
        return 1 if self.reply is None else sum(map(_is_unfinished, self.reply.generations))

    @property
    def tokens(self) -> int:
        generations = () if self.reply is None else self.reply.generations
        return sum(
            len(each.request.tokens) - (each.request.prompt_tokens if choice % self.count else 0)
            for choice, each in enumerate(generations)
            if _is_unfinished(each)
        )


class Service:
    """Its coroutines belong to one event loop. Any thread may call its other methods."""

    def __init__(self, options: ServerOptions) -> None:
        self.options, self.metrics = options, Metrics()
        self.names = [options.name, *options.aliases]
        self.is_draining = False
        self.exchanges: set[Exchange] = set()
        self._claims: set[_Claim] = set()
        self._loaded = Future[_Loaded]()
        # So that a waiter who leaves cannot cancel it.
        self._loaded.set_running_or_notify_cancel()
        self._small, self._large, self._embedding = map(ThreadPoolExecutor, (8, 1, 1))

    def open(self, model: Model, embedder: Embedder | None) -> None:
        """Requests that came earlier have been waiting for this."""
        _warm_up(model)
        engine, gauge = model.engine, self.metrics.gauge
        gauge("requests_active", "Requests running or waiting.", self._places)
        gauge("requests_running", "Those that hold pages of the KV cache.", lambda: engine.running)
        gauge("requests_limit", "The most that may be active.", lambda: self.options.max_requests)
        gauge("kv_bytes", "What the KV cache has grown to.", lambda: engine.kv_bytes)
        gauge("kv_tokens", "The tokens of the active requests.", self._tokens)
        gauge("kv_tokens_limit", "The most that the KV cache holds.", lambda: engine.most_tokens)
        self._loaded.set_result(_Loaded(model, embedder, Driver(engine)))

    @property
    def is_ready(self) -> bool:
        return self._loaded.done() and not self.is_draining

    @property
    def is_idle(self) -> bool:
        return not self._claims

    def abort(self) -> None:
        """End what is left, with an error that its client can read."""
        self.is_draining = True
        if not self._loaded.done():
            self._loaded.set_exception(stopping())
        for exchange in list(self.exchanges):
            exchange.abort()

    async def loaded(self) -> _Loaded:
        loaded = self._loaded
        return loaded.result() if loaded.done() else await asyncio.wrap_future(loaded)

    async def generate(self, kind: type[Translation], exchange: Exchange) -> None:
        with self._claim() as claim:
            model, _, driver = await self.loaded()
            pool = self._large if len(exchange.body) > _LARGE_BYTES else self._small
            translation, generations = await _run(
                pool, lambda: self._prepare(kind(exchange.body, model, self.names), model, driver)
            )
            order = translation.order
            reply = claim.reply = Reply(driver, generations, is_streamed=order.is_streamed)
            claim.count = order.count
            self._check_places()
            if self._tokens() > max(model.engine.most_tokens, claim.tokens):
                raise Refusal(429, "The KV cache is full of other requests. Try again shortly.")
            try:
                driver.start(reply)
                if order.is_streamed:
                    await self._stream(translation, reply, exchange)
                else:
                    await self._answer(translation, reply, exchange)
            finally:
                reply.cancel()
                for generation in generations:
                    self.metrics.count_tokens(generation.request)

    def _prepare(
        self, translation: Translation, model: Model, driver: Driver
    ) -> tuple[Translation, list[Generation]]:
        order, limit = translation.order, self.options.max_requests
        if len(order.prompts) * order.count > limit:
            message = f"The prompts times `n` come to over {limit}. Split the request."
            raise Refusal(400, message, param="n")
        generations, seed = [], order.arguments.get("seed")
        for prompt in order.prompts:
            for choice in range(order.count):
                arguments = order.arguments | {"seed": None if seed is None else seed ^ choice}
                generations.append(model.start(prompt, driver.inbox, **arguments))
                generations[-1].request.is_followed |= order.is_streamed
        return translation, generations

    async def _answer(self, translation: Translation, reply: Reply, exchange: Exchange) -> None:
        async for _ in reply.batches():
            pass
        response = await _run(
            self._small, lambda: json_response(translation.whole(_completions(reply)))
        )
        await exchange.respond(response)

    async def _stream(self, translation: Translation, reply: Reply, exchange: Exchange) -> None:
        await exchange.begin_stream()
        has_begun = False
        async for batch in reply.batches():
            events: list[bytes] = []
            if not has_begun:
                has_begun = True
                self.metrics.first_token_seconds.observe(time.perf_counter() - exchange.arrival)
                events += translation.opening(_completions(reply))
            for update in batch:
                events += translation.events(update)
            await exchange.send_events(events)
        await exchange.send_events(translation.closing(_completions(reply)), status=200)

    async def embed(self, exchange: Exchange) -> None:
        with self._claim():
            if (embedder := (await self.loaded()).embedder) is None:
                message = "This server has no embedder. Start it with --embedder MODEL."
                raise Refusal(404, message, param="model", code="model_not_found")
            name = self.options.embedder_name
            job = await _run(self._small, Embeddings, exchange.body, embedder, name)
            for texts in job.parts():
                await _run(self._embedding, job.embed, texts)
            self.metrics.embedded_tokens.inc(job.tokens)
        await exchange.respond(json_response(job.whole()))

    @contextmanager
    def _claim(self) -> Iterator[_Claim]:
        if self.is_draining:
            raise stopping()
        self._claims.add(claim := _Claim())
        try:
            self._check_places()
            yield claim
        finally:
            self._claims.remove(claim)

    def _check_places(self) -> None:
        if self._places() > (limit := self.options.max_requests):
            raise Refusal(429, f"The server takes {limit} requests at a time. Try again shortly.")

    def _places(self) -> int:
        return sum(claim.places for claim in list(self._claims))

    def _tokens(self) -> int:
        return sum(claim.tokens for claim in list(self._claims))


def _warm_up(model: Model) -> None:
    """Build the tables that hold the GIL for a while, before they can hold up anyone's stream."""
    with suppress(TileworkError):
        model.generate([0], schema={}, max_tokens=0)
        _ = model.tokenizer.token_bytes


async def _run(pool: ThreadPoolExecutor, work: Callable[..., _Result], *inputs: object) -> _Result:
    return await asyncio.wrap_future(pool.submit(work, *inputs))


def _completions(reply: Reply) -> Sequence[Completion]:
    return [generation.completion() for generation in reply.generations]


def _is_unfinished(generation: Generation) -> bool:
    return generation.finish_reason is None
