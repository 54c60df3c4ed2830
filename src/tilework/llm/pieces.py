"""A reply's text as its tokens arrive. A token costs the same however long the reply is."""

from collections.abc import Sequence

from tilework.llm.overlap import common_length
from tilework.llm.tokenizer import Tokenizer

# What the bytes of an unfinished character decode to.
_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER_BYTES = 4
# Bytes that are no text, and tokens that each end within a character, can go on for ever.
_MOST_HELD = 4 * _LONGEST_CHARACTER_BYTES


class Detokenizer:
    """Turns tokens into text one at a time, and holds back a character until it is whole.

    A token's text depends on what precedes it (SentencePiece drops a leading space), so new
    tokens are decoded behind the last ones that were given out.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        tails = (prompt[-length:] for length in range(1, _LONGEST_CHARACTER_BYTES + 1))
        self._given = next((list(t) for t in tails if _REPLACEMENT not in self._decode(t)), [])
        self._given_text = self._decode(self._given)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if text and not text.endswith(_REPLACEMENT):
            self._given, self._held = self._held, []
            self._given_text = self._decode(self._given)
            return text
        # A special token, say. A space that a decoder drops would show the second time.
        if not self._decode([token, token]):
            self._held.pop()
        elif len(self._held) > _MOST_HELD:
            self._given, self._held = self._held[-_LONGEST_CHARACTER_BYTES:], []
            self._given_text = self._decode(self._given)[:-1]
            return text[:-1]
        return ""

    def rest(self) -> str:
        """The text that is being held back."""
        text, given = self._decode(self._given + self._held), self._given_text
        if text.startswith(given):
            return text[len(given) :]
        # With byte fallback, a run of bytes is text only as a whole, so one can change its start.
        return text[common_length(text, given) :]


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        # The stop string that ended the text, once one has.
        self.stopped: str | None = None

    def push(self, piece: str, *, last: bool = False) -> str:
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.stopped = min(found)
            return text[:end]
        end = len(text) if last or not self._stops else first_possible(self._stops, text)
        self._held = text[end:]
        return text[:end]


def first_possible(needles: Sequence[str], text: str) -> int:
    """The first place from which more text could complete one of the needles, or else its end."""
    starts = range(max(len(text) - max(map(len, needles)), 0), len(text) + 1)
    return next(at for at in starts if any(needle.startswith(text[at:]) for needle in needles))
