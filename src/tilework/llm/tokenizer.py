"""Text to token ids, and back."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from tilework.errors import ArgumentError, FormatError, NotFoundError
from tilework.formats.checkpoint import TOKENIZER, Checkpoint
from tilework.formats.text_files import REPAIR
from tilework.llm.chat import ChatTemplate
from tilework.llm.tools import CALL_FORMATS

# The characters that take some milliseconds to encode.
_LONG_TEXT = 16_000
# A code point that Unicode reserves for a program's own use, and that no text should hold.
_BREAK = "\ufdd0"
# Unlike the words and the runs of white space that some tokenizers add.
_MARKUP = re.compile(r"[^\w\s].")


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Description(msgspec.Struct):
    added_tokens: list[AddedToken] = []


class Tokenizer:
    """A checkpoint's tokenizer. If it has none, prompts are token ids and the text is empty."""

    def __init__(self, checkpoint: Checkpoint, template: ChatTemplate | None = None) -> None:
        self._template = template
        self._folder, self._path = checkpoint.folder, checkpoint.source(TOKENIZER)
        self._text = text = checkpoint.text(TOKENIZER)
        self._backend: Any = None if text is None else load_backend(text, self._path)

    @property
    def description(self) -> str:
        """The text of its file."""
        return self._require()

    def _require(self) -> str:
        if self._text is None:
            raise NotFoundError(
                f"The model in {self._folder} has no {TOKENIZER}. Add one, or pass token ids."
            )
        return self._text

    @functools.cached_property
    def added_tokens(self) -> list[AddedToken]:
        return msgspec.json.decode(self.description, type=_Description).added_tokens

    @functools.cached_property
    def special_ids(self) -> set[int]:
        return {token.id for token in self.added_tokens if token.special}

    @functools.cached_property
    def call_markers(self) -> dict[int, str]:
        """The special tokens that open or close a tool call, and which `decode` leaves out."""
        texts = {text for format in CALL_FORMATS for text in (format.opener, format.closer)}
        return {x.id: x.content for x in self.added_tokens if x.special and x.content in texts}

    @functools.cached_property
    def token_bytes(self) -> list[bytes]:
        """By id, with special tokens as their text. A token may hold part of a character."""
        from llguidance import LLTokenizer

        vocabulary = LLTokenizer(self.description, eos_token=0, slices=[])
        added = {token.id: token.content.encode() for token in self.added_tokens}
        ids = range(vocabulary.vocab_size)
        return [added.get(token) or vocabulary.decode_bytes([token]) for token in ids]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._require()
        check_unicode("The prompt", text)
        return token_ids(self._backend, text, add_special_tokens=add_special_tokens)

    def escaped(self, value: Any) -> Any:
        """A copy of a JSON value, with the text of each special token in it broken up."""
        match value:
            case str():
                return self._special_start.sub(rf"\g<0>{_BREAK}", value)
            case list() | tuple():
                return [self.escaped(item) for item in value]
            case Mapping():
                return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return value

    def encode_chat(self, text: str) -> list[int]:
        """What a template made of `escaped` values, which are joined again as plain text.

        The template writes the start token itself, if the model wants one.
        """
        check_unicode("The conversation", text)
        if _BREAK not in text:
            return self.encode(text, add_special_tokens=False)
        return token_ids(self._joining, text, add_special_tokens=False)

    @functools.cached_property
    def _reserved(self) -> set[str]:
        """The special tokens, and those that open turns but are not marked so, as DeepSeek's."""
        turns = "" if self._template is None else self._template.sample()
        return {
            token.content
            for token in self.added_tokens
            if token.special or (token.content in turns and _MARKUP.match(token.content))
        }

    @functools.cached_property
    def _special_start(self) -> re.Pattern[str]:
        texts = map(re.escape, self._reserved)
        return re.compile(f"(?={'|'.join(texts) or '(?!)'}).", re.DOTALL)

    @functools.cached_property
    def _joining(self) -> Any:
        """A tokenizer finds special tokens before it normalizes, so the joining is a normalizer.

        The text stays in one piece, which matters to those that treat a piece's start specially.
        """
        parts: dict[str, Any] = msgspec.json.decode(self.description, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(parts.get("added_tokens", b"[]"))
        parts["added_tokens"] = [
            x | {"normalized": False} if x["content"] in self._reserved else x for x in added
        ]
        join = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [join, msgspec.json.decode(parts.get("normalizer", b"null"))]
        parts["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        return load_backend(msgspec.json.encode(parts).decode(), self._path)

    def decode(self, token_ids: Sequence[int]) -> str:
        """The text of these tokens, without the special ones."""
        return "" if self._backend is None else str(self._backend.decode(list(token_ids)))


def token_ids(backend: Any, text: str, *, add_special_tokens: bool = True) -> list[int]:
    # Only a batch lets other threads run meanwhile, but it also starts a pool of its own.
    if len(text) > _LONG_TEXT:
        return list(backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
    return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)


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
