"""One prompt's way to its completion: when it ends, and what text it has produced."""

from collections.abc import Sequence, Set
from typing import Literal

import msgspec

from tilework.llm.options import Sampling
from tilework.llm.pages import Request
from tilework.llm.tokenizer import Detokenizer, StopFilter, Tokenizer

FinishReason = Literal["stop", "length"]


class Timings(msgspec.Struct, frozen=True):
    # Running the prompt, which gives the first token.
    prompt_seconds: float
    # Producing all the tokens after the first.
    generation_seconds: float


class Completion(msgspec.Struct, frozen=True):
    # Without special tokens, and cut before the stop string.
    text: str
    # Every sampled token, the one that ended the generation among them.
    token_ids: list[int]
    # "stop" for an end token or a stop string, "length" for `max_tokens` or a full context.
    finish_reason: FinishReason
    prompt_tokens: int
    timings: Timings


class Generation:
    def __init__(
        self,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        sampling: Sampling,
        max_tokens: int,
        end_tokens: Set[int],
        stops: Sequence[str],
    ) -> None:
        self.request = Request(list(prompt), sampling)
        self.longest = len(prompt) + max_tokens
        self.finished = max_tokens == 0
        self._prompt_tokens = len(prompt)
        self._end_tokens = end_tokens
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stop_filter = StopFilter(stops)
        self._stopped = False
        self._pieces: list[str] = []
        self._step_seconds: list[float] = []

    def accept(self, token: int) -> str:
        """Append a sampled token, and return the text that has become certain."""
        self.request.tokens.append(token)
        is_end = token in self._end_tokens
        is_last = is_end or len(self.request.tokens) == self.longest
        text = "" if is_end else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.rest()
        piece = self._stop_filter.push(text, last=is_last)
        self._pieces.append(piece)
        self._stopped = is_end or self._stop_filter.stopped
        self.finished = is_last or self._stopped
        return piece

    def record(self, seconds: float) -> None:
        """Note how long the latest token took."""
        self._step_seconds.append(seconds)

    def completion(self) -> Completion:
        return Completion(
            text="".join(self._pieces),
            token_ids=self.request.tokens[self._prompt_tokens :],
            finish_reason="stop" if self._stopped else "length",
            prompt_tokens=self._prompt_tokens,
            timings=Timings(sum(self._step_seconds[:1], 0.0), sum(self._step_seconds[1:], 0.0)),
        )
