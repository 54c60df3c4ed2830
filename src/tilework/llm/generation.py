"""The caller's side of a request: its tokens become text, in the caller's own thread."""

from collections.abc import Generator, Iterator, Sequence
from typing import Literal, Self

import msgspec

from tilework.llm.calls import CallParser
from tilework.llm.engine import Engine
from tilework.llm.pieces import Detokenizer, StopFilter
from tilework.llm.request import Request, TokenLogprobs
from tilework.llm.tokenizer import Tokenizer
from tilework.llm.tools import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


class Timings(msgspec.Struct, frozen=True):
    """The steps that the request took part in. Waiting for one, or for a reader, does not count."""

    # Running the prompt, which gives the first token.
    prompt_seconds: float
    # Producing all the tokens after the first.
    generation_seconds: float


class Completion(msgspec.Struct, frozen=True):
    """What a model gave for one prompt."""

    # Without special tokens or tool calls, and cut before the stop string.
    text: str
    tool_calls: list[ToolCall]
    # Every sampled token, the one that ended the generation among them.
    token_ids: list[int]
    # "stop" for an end token or a stop string, "length" for `max_tokens` or a full context,
    # "tool_calls" for a turn that ended with some made, and None for a stream that is still going.
    finish_reason: FinishReason | None
    # The stop string that ended the text, if one did.
    stop_string: str | None
    # One for each token, if they were asked for.
    logprobs: list[TokenLogprobs] | None
    prompt_tokens: int
    # The prompt's tokens that the prefix cache supplied.
    cached_tokens: int
    # The guesses that speculation checked, and those that were right.
    drafted_tokens: int
    accepted_tokens: int
    timings: Timings


class Generation:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        calls: CallParser | None = None,
    ) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        if len(request.tokens) == request.longest:
            self.finish_reason = "length"
        self._detokenizer = Detokenizer(tokenizer, request.tokens)
        self._stop_filter = StopFilter(stops)
        self._calls = calls
        self._markers = {} if calls is None else tokenizer.call_markers
        self._pieces: list[str | ToolCall] = []

    def read(self) -> Iterator[str | ToolCall]:
        """What each new token makes certain, if only "". The engine may be past a stop string."""
        request = self.request
        # Asked first, since tokens may arrive meanwhile.
        is_over = request.is_over
        while self.finish_reason is None and request.seen < len(request.tokens):
            token = request.tokens[request.seen]
            request.seen += 1
            if token in request.end_tokens:
                yield from self._pass_on("", "stop")
            else:
                reason: FinishReason | None = "length" if request.seen == request.longest else None
                text = self._detokenizer.push(token) + self._markers.get(token, "")
                yield from self._pass_on(text, reason)
        if is_over and self.finish_reason is None:
            if request.error is not None:
                raise request.error
            yield from self._pass_on("", "cancelled")

    def _pass_on(self, text: str, reason: FinishReason | None) -> list[str | ToolCall]:
        if reason is not None:
            text += self._detokenizer.rest()
        piece = self._stop_filter.push(text, last=reason is not None)
        reason = "stop" if self._stop_filter.stopped else reason
        pieces: list[str | ToolCall] = [piece]
        if self._calls is not None:
            pieces = list(self._calls.push(piece, last=reason is not None)) or [""]
            if self._calls.is_done or (reason == "stop" and self._calls.has_called):
                reason = "tool_calls"
        self._pieces += pieces
        if reason is not None:
            self._finish(reason)
        return pieces

    def cancel(self) -> None:
        self._finish(self.finish_reason or "cancelled")

    def _finish(self, reason: FinishReason | None) -> None:
        self.finish_reason = reason
        self.request.close()

    def completion(self) -> Completion:
        request = self.request
        positions = range(request.prompt_tokens, request.seen)
        has_logprobs = request.sampling.logprobs >= 0
        return Completion(
            text="".join(piece for piece in self._pieces if isinstance(piece, str)),
            tool_calls=[piece for piece in self._pieces if isinstance(piece, ToolCall)],
            token_ids=request.tokens[positions.start : positions.stop],
            finish_reason=self.finish_reason,
            stop_string=self._stop_filter.stopped,
            logprobs=[request.logprobs[at] for at in positions] if has_logprobs else None,
            prompt_tokens=request.prompt_tokens,
            cached_tokens=request.cached_tokens,
            drafted_tokens=request.drafted_tokens,
            accepted_tokens=request.accepted_tokens,
            timings=Timings(request.prompt_seconds, request.generation_seconds),
        )


class Stream:
    """A completion's text in pieces. It starts when first read, and may be dropped at any time."""

    def __init__(self, engine: Engine, generation: Generation) -> None:
        self._generation = generation
        # Not a method, so that no cycle keeps a dropped stream's request running.
        self._pieces = _follow(engine, generation)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece for piece in self._pieces if isinstance(piece, str))

    def events(self) -> Iterator[str | ToolCall]:
        """The pieces of text, and among them each tool call as soon as it is whole."""
        return self._pieces

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel what is left. Any thread may do so, even while another is reading."""
        self._generation.cancel()

    def completion(self) -> Completion:
        """All that has been read so far."""
        return self._generation.completion()


def _follow(engine: Engine, generation: Generation) -> Generator[str | ToolCall, None, None]:
    request = generation.request
    try:
        engine.submit(request)
        while generation.finish_reason is None:
            engine.wait(request.inbox)
            yield from filter(None, generation.read())
    finally:
        generation.cancel()
