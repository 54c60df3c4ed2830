"""Text to token ids, and back."""

import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from tilework.errors import ArgumentError, FormatError, NotFoundError
from tilework.formats.checkpoint import TOKENIZER, Checkpoint
from tilework.formats.text_files import REPAIR
from tilework.llm.chat import ChatTemplate, Message
from tilework.llm.tools import CALL_FORMATS

# The characters that take some milliseconds to encode.
_LONG_TEXT = 16_000
# A code point that Unicode reserves for a program's own use, and that no text should hold.
_BREAK = "\ufdd0"
# Unlike the words and the runs of white space that some tokenizers add.
_MARKUP = re.compile(r"[^\w\s].")
# How many times as long the steps of a tokenizer's file may make a text.
_MOST_GROWTH = 1 << 16


class AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Description(msgspec.Struct):
    added_tokens: list[AddedToken] = []


class _Steps(msgspec.Struct):
    normalizer: Any = None
    pre_tokenizer: Any = None
    decoder: Any = None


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
        text = self.description
        with _blamed(self._path):
            tokens = msgspec.json.decode(text, type=_Description).added_tokens
        return [token for token in tokens if token.content]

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

        added = {token.id: token.content.encode() for token in self.added_tokens}
        try:
            vocabulary = LLTokenizer(self.description, eos_token=0, slices=[])
        except ValueError:
            # It knows the tokenizers that split characters into bytes. Others' tokens are whole.
            count = len(json.loads(self.description)["model"]["vocab"]) + len(added)
            return [added.get(token) or self.decode([token]).encode() for token in range(count)]
        ids = range(vocabulary.vocab_size)
        return [added.get(token) or vocabulary.decode_bytes([token]) for token in ids]

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        self._require()
        check_unicode("The prompt", text)
        return token_ids(self._backend, text, add_special_tokens=add_special_tokens)

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, opens_reply: bool = True
    ) -> str:
        """The template's text for `encode_chat`, in which only it has made special tokens."""
        assert self._template is not None
        render = functools.partial(self._template.render, opens_reply=opens_reply)
        given = _broken([messages, variables], self._special_start)
        text = render(*given)
        # A template that deletes or joins text could still make a token out of pieces.
        if (wary := _broken([messages, variables], self._possible_start)) == given:
            return text
        safe, tokens_in = render(*wary), self._special_start.findall
        if len(tokens_in(safe)) >= len(tokens_in(text)):
            return text
        if safe.replace(_BREAK, "") != text.replace(_BREAK, ""):
            raise ArgumentError(
                "The model's chat template makes a special token out of the messages' text. "
                "Remove the pieces of that token from them."
            )
        return safe

    def escaped(self, text: str) -> str:
        """With the text of each special token in it broken up."""
        return str(_broken(text, self._special_start))

    def encode_chat(self, text: str) -> list[int]:
        """What a template made in `render`. What was broken up is joined again, as plain text.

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
        return re.compile(f"(?={_any_of(self._reserved)}).", re.DOTALL)

    @functools.cached_property
    def _possible_start(self) -> re.Pattern[str]:
        """Also each mark that opens a special token, unless it opens what the template seeks."""
        reserved, literals = self._reserved, self._template.literals if self._template else ()
        marks = {text[0] for text in reserved if _MARKUP.match(text)}
        sought = [
            literal
            for literal in literals
            if literal[0] in marks and not any(x.startswith(literal) for x in reserved)
        ]
        special, spared, mark = map(_any_of, (reserved, sought, marks))
        return re.compile(f"(?={special}|(?!{spared})(?:{mark})).", re.DOTALL)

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
        with _blamed(self._path):
            return "" if self._backend is None else str(self._backend.decode(list(token_ids)))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"


def _broken(value: Any, starts: re.Pattern[str]) -> Any:
    """A copy of a JSON value, with a break after each character that `starts` matches."""
    match value:
        case str():
            return starts.sub(rf"\g<0>{_BREAK}", value)
        case list() | tuple():
            return [_broken(item, starts) for item in value]
        case Mapping():
            return {_broken(key, starts): _broken(item, starts) for key, item in value.items()}
    return value


def token_ids(backend: Any, text: str, *, add_special_tokens: bool = True) -> list[int]:
    # Only a batch lets other threads run meanwhile, but it also starts a pool of its own.
    with _blamed(f"The model's {TOKENIZER}"):
        if len(text) > _LONG_TEXT:
            return list(backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)


@contextmanager
def _blamed(file: object) -> Iterator[None]:
    """The library finds some damage only in use, and raises a bare `Exception`, or panics."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise FormatError(f"{file} is not a tokenizer: {error}. {REPAIR}") from error


def check_unicode(name: str, text: str) -> None:
    """Python's strings can hold lone surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} is not valid Unicode at character {error.start}. Pass it as UTF-8."
        ) from error


def _growth(part: Any) -> float:
    """Steps that each double a text soon ask for all memory, and the library then aborts."""
    if isinstance(part, dict):
        return _own_growth(part) * _growth(list(part.values()))
    return math.prod(map(_growth, part)) if isinstance(part, list) else 1.0


def _own_growth(step: dict[str, Any]) -> float:
    match step:
        case {"pattern": {"String": str(old)}, "content": str(new)} if old:
            return max(len(new) / len(old), 1.0)
        case {"pattern": _, "content": str(new)}:
            # It may match between each two characters.
            return len(new) + 1.0
        case {"type": "ByteLevel" | "Precompiled" | "BPEDecoder" | "CTC"}:
            return 2.0
    return 1.0


def load_backend(text: str, path: Path, *, truncates: bool = False) -> Any:
    """What encodes and decodes, in tokenizers 1 and in 0.x, which transformers still requires."""
    with _blamed(path):
        steps = msgspec.json.decode(text, type=_Steps)
        if _growth([steps.normalizer, steps.pre_tokenizer, steps.decoder]) > _MOST_GROWTH:
            raise ValueError(f"its steps could make a text over {_MOST_GROWTH:,} times as long")
        backend: Any = tokenizers.Tokenizer.from_str(text)
        # A file saved during training may still ask for truncation or padding, which would alter
        # prompts silently.
        if hasattr(backend, "compile"):
            backend.truncation, backend.padding = backend.truncation if truncates else None, None
            return backend.compile()
    if not truncates:
        backend.no_truncation()
    backend.no_padding()
    return backend
