"""Guessing the next token with a small model, which samples with the request's own noise."""

import math
from collections.abc import Container, Sequence

from tilework.errors import ArgumentError
from tilework.llm.manifest import Manifest
from tilework.llm.request import Request
from tilework.llm.runner import STEP_TOKENS, Chunk, Runner
from tilework.llm.tokenizer import Tokenizer

# The longest backlog that joins other requests in one step.
_JOINT_TOKENS = 16


def check_vocabulary(
    tokenizer: Tokenizer, manifest: Manifest, draft_tokenizer: Tokenizer, draft: Manifest
) -> None:
    """Models of one family may pad their vocabularies differently, so the ids' texts decide."""
    ids = range(min(manifest.vocabulary, draft.vocabulary))
    text, draft_text = tokenizer.decode(ids), draft_tokenizer.decode(ids)
    if text != draft_text if text and draft_text else manifest.vocabulary != draft.vocabulary:
        raise ArgumentError(
            f"The draft's vocabulary of {draft.vocabulary:,} tokens is not the model's, of "
            f"{manifest.vocabulary:,}. Use a draft with the same tokenizer."
        )


class Drafter:
    def __init__(self, runner: Runner, vocabulary: int) -> None:
        """`vocabulary` is the target's. Padding may make the two differ in size."""
        self.runner = runner
        self._vocabulary = min(vocabulary, runner.vocabulary)
        # For this round, the positions up to which requests have run, drafted tokens included.
        self._reached: dict[Request, int] = {}

    def backlog(self, request: Request) -> int:
        """About how many tokens it would have to run for its next guess."""
        lease = self.runner.pages.leases.get(request)
        cached = request.cached_tokens if lease is None else lease.cached
        return len(request.tokens) + len(request.drafted) - self._reached.get(request, cached)

    def guess(self, requests: Sequence[Request]) -> dict[Request, tuple[int, float]]:
        """The token after each request's drafted ones and its probability, where it can tell."""
        chunks = [chunk for request in requests if (chunk := self._catch_up(request))]
        if not chunks:
            return {}
        guesses = {}
        for row, (chunk, token) in enumerate(zip(chunks, self.runner.run(chunks), strict=True)):
            self._reached[chunk.lease.request] = chunk.end
            if 0 <= token < self._vocabulary:
                guesses[chunk.lease.request] = token, math.exp(self.runner.logprob(row))
        return guesses

    def begin(self, running: Container[Request]) -> None:
        """Start a round, and let go of the requests that are no longer running."""
        self._reached = {}
        for request in [each for each in self.runner.pages.leases if each not in running]:
            self.runner.pages.release(request)

    def settle(self) -> None:
        """End a round: keep the keys and values of the drafted tokens that were accepted."""
        for request, reached in self._reached.items():
            self.runner.pages.leases[request].cached = min(reached, len(request.tokens) - 1)

    def _catch_up(self, request: Request) -> Chunk | None:
        """The chunk that ends at the last drafted token. A long backlog is run first."""
        pages, end = self.runner.pages, len(request.tokens) + len(request.drafted)
        if end > self.runner.context:
            return None
        lease = pages.leases.get(request) or pages.admit(request)
        if lease is None or not pages.extend(lease, end):
            return None
        start = self._reached.get(request, lease.cached)
        if max((*request.between(start, end), *request.sampling.logit_bias)) >= self._vocabulary:
            return None
        while len(request.tokens) - start > _JOINT_TOKENS:
            stop = min(start + STEP_TOKENS, len(request.tokens) - 1)
            self.runner.run([Chunk(lease, start, stop, 0)])
            start = lease.cached = stop
        return Chunk(lease, start, end, 1)
