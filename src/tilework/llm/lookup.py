"""Guessing the next token from what followed the latest ones before."""

from typing import NamedTuple

# The lengths of the runs of tokens that are looked up, longest first.
_RUNS = 3, 2, 1
LONGEST_RUN = _RUNS[0]


class Match(NamedTuple):
    """The `length` tokens before position `source` equal the latest ones."""

    source: int
    length: int


class Lookup:
    """An index of a growing list of tokens. A new token costs the same at any length."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        # For each run, the position after its latest occurrence.
        self._sources: dict[tuple[int, ...], int] = {}
        for length in _RUNS:
            runs = zip(*(tokens[skip:-1] for skip in range(length)), strict=False)
            self._sources.update(zip(runs, range(length, len(tokens)), strict=True))
        self._indexed = len(tokens)
        self._match = self.follow(None, tokens[-LONGEST_RUN:])

    def update(self) -> Match | None:
        """Take in the tokens that have been added, and give the match of the whole list."""
        tokens, sources = self._tokens, self._sources
        for position in range(self._indexed, len(tokens)):
            before = tuple(tokens[max(position - LONGEST_RUN, 0) : position])
            for length in _RUNS:
                sources[before[-length:]] = position
            self._match = self.follow(self._match, [*before, tokens[position]])
        self._indexed = len(tokens)
        return self._match

    def follow(self, match: Match | None, latest: list[int]) -> Match | None:
        """The match once the last of `latest` is added. It keeps to a passage while that fits."""
        if match is not None and self._tokens[match.source] == latest[-1]:
            source, length = match.source + 1, match.length + 1
            if length >= LONGEST_RUN and source < len(self._tokens):
                return Match(source, length)
        for length in _RUNS:
            if source := self._sources.get(tuple(latest[-length:]), 0):
                return Match(source, length)
        return None
