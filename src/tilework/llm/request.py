"""A request as the engine sees it: tokens, and how to choose more. It knows nothing of text."""

import threading
from array import array
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from tilework.llm.lookup import Lookup

if TYPE_CHECKING:
    from tilework.llm.constraint import Constraint

# Is given each of a caller's requests that has news. `None` only wakes the caller.
Inbox: TypeAlias = "SimpleQueue[Request | None]"


class TokenLogprobs(msgspec.Struct, frozen=True):
    """Natural logarithms, after the bias, penalties and masks, and before the temperature."""

    token_id: int
    logprob: float
    # The likeliest tokens, in order, with their log-probabilities.
    top: dict[int, float]


@dataclass(frozen=True)
class Sampling:
    """How a request's next token is chosen. The noise depends only on the seed and the position."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # How many of the likeliest tokens to report, or -1 for no log-probabilities at all.
    logprobs: int = -1

    @property
    def changes_logits(self) -> bool:
        penalties = self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty
        return bool(self.logit_bias) or any(penalties)


@dataclass(eq=False, slots=True)
class Request:
    """Only the thread that is running a step adds tokens. Any thread may read them.

    All else follows from the tokens, so a step that is cut short leaves nothing to undo.
    """

    tokens: list[int]
    # The most tokens that it may come to, prompt included.
    longest: int
    sampling: Sampling = field(default_factory=Sampling)
    end_tokens: Set[int] = frozenset()
    constraint: "Constraint | None" = None
    # If given, the request generates nothing, and this receives the logits after each token.
    logits: NDArray[np.float32] | None = None
    chunk_tokens: int | None = None

    inbox: Inbox = field(default_factory=SimpleQueue)
    # Whether its caller wants each token as it comes, and how many the caller has seen.
    is_followed: bool = False
    seen: int = field(init=False)
    cancel: threading.Event | None = None
    is_closed: bool = False
    error: Exception | None = None

    prompt_tokens: int = field(init=False)
    # Guesses at the next tokens, which the coming step checks.
    drafted: list[int] = field(default_factory=list)
    lookup: Lookup | None = None
    tally: "Tally | None" = None

    # By position.
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    cached_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prompt_seconds: float = 0.0
    generation_seconds: float = 0.0

    def __post_init__(self) -> None:
        self.prompt_tokens = self.seen = len(self.tokens)

    @property
    def is_over(self) -> bool:
        tokens = self.tokens
        return (
            self.is_closed
            or len(tokens) >= self.longest
            or (tokens[-1] in self.end_tokens and len(tokens) > self.prompt_tokens)
            or (self.cancel is not None and self.cancel.is_set())
        )

    def close(self, error: Exception | None = None) -> None:
        """This takes no lock, as the garbage collector may call it in any thread at any moment."""
        self.error = self.error or error
        self.is_closed = True
        self.inbox.put(self)

    def between(self, start: int, end: int) -> list[int]:
        """The tokens at these positions, where the drafted ones follow the others."""
        length = len(self.tokens)
        if end <= length:
            return self.tokens[start:end]
        return self.tokens[start:] + self.drafted[max(start - length, 0) : end - length]


class Tally:
    """The distinct tokens whose logits a request changes, in the form that `nn.penalize` takes."""

    def __init__(self, request: Request) -> None:
        bias = request.sampling.logit_bias
        prompt = dict.fromkeys(request.tokens[: request.prompt_tokens], 0)
        has_repetition = request.sampling.repetition_penalty != 1
        counts = dict.fromkeys(bias, -1) | (prompt if has_repetition else {})
        self._places = {token: place for place, token in enumerate(counts)}
        self._columns = (
            array("i", counts),
            array("i", counts.values()),
            array("f", [bias.get(token, 0.0) for token in counts]),
        )
        self._counted = request.prompt_tokens

    def columns(self, tokens: list[int], drafted: Sequence[int]) -> "_Columns":
        """The tokens, their counts and their biases, as they are after `tokens` and `drafted`."""
        _count(tokens[self._counted :], self._columns, self._places, self._places)
        self._counted = len(tokens)
        if not drafted:
            return self._columns
        ids, counts, biases = self._columns
        copy = ids[:], counts[:], biases[:]
        _count(drafted, copy, self._places, {})
        return copy


_Columns: TypeAlias = "tuple[array[int], array[int], array[float]]"


def _count(
    tokens: Sequence[int], columns: _Columns, known: Mapping[int, int], added: dict[int, int]
) -> None:
    ids, counts, biases = columns
    for token in tokens:
        if (place := known.get(token, added.get(token))) is None:
            added[token] = len(ids)
            ids.append(token)
            counts.append(1)
            biases.append(0.0)
        else:
            counts[place] = max(counts[place], 0) + 1
