"""Text to token ids, and token ids back to text as they are generated."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tilework.errors import ArgumentError, FormatError, NotFoundError
from tilework.formats.checkpoint import TOKENIZER, Checkpoint
from tilework.formats.text_files import REPAIR

# What the bytes of an unfinished character decode to.
_REPLACEMENT = "\ufffd"
_LONGEST_CHARACTER_BYTES = 4


class Tokenizer:
    """A checkpoint's tokenizer. If it has none, prompts are token ids and the text is empty."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, text = checkpoint.folder, checkpoint.text(TOKENIZER)
        self._backend = None if text is None else load_backend(text, checkpoint.source(TOKENIZER))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._backend is None:
            raise NotFoundError(
                f"The model in {self._folder} has no {TOKENIZER}. Add one, or pass token ids."
            )
        check_unicode("The prompt", text)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, without the special ones."""
        return "" if self._backend is None else str(self._backend.decode(list(token_ids)))


def check_unicode(name: str, text: str) -> None:
    """Python's strings can hold lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} is not valid Unicode at character {error.start}. Pass it as UTF-8."
        ) from error


def load_backend(text: str, path: Path, *, truncates: bool = False) -> Any:
    """What encodes and decodes, in tokenizers 1 and in 0.x, which transformers still requires."""
    try:
        backend: Any = tokenizers.Tokenizer.from_str(text)
        # A file saved during training may still ask for truncation or padding, which would alter
        # prompts silently.
        if hasattr(backend, "compile"):
            backend.truncation, backend.padding = backend.truncation if truncates else None, None
            return backend.compile()
    except Exception as error:  # The library raises nothing narrower.
        raise FormatError(f"{path} is not a tokenizer: {error}. {REPAIR}") from error
    if not truncates:
        backend.no_truncation()
    backend.no_padding()
    return backend


class Detokenizer:
    """Turns tokens into text one at a time, and holds back a character until it is whole.

    A token's text depends on what precedes it (SentencePiece drops a leading space), so new
    tokens are decoded behind the last ones that were given out.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        tails = (prompt[-length:] for length in range(1, _LONGEST_CHARACTER_BYTES + 1))
        self._given = next((list(t) for t in tails if _REPLACEMENT not in self._decode(t)), [])
        self._held: list[int] = []

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self.rest()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._given, self._held = self._held, []
        return text

    def rest(self) -> str:
        """The text that is being held back."""
        return self._decode(self._given + self._held)[len(self._decode(self._given)) :]


class StopFilter:
    """Passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str, *, last: bool = False) -> str:
        text = self._held + piece
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)]
        end = len(text) if last or not self._stops else self._first_possible_stop(text)
        self._held = text[end:]
        return text[:end]

    def _first_possible_stop(self, text: str) -> int:
        return next(
            start
            for start in range(len(text) + 1)
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
