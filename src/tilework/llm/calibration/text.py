"""The text to calibrate on, from files as people save them to sequences of tokens."""

import gzip
import json
import re
import tomllib
import zlib
from collections.abc import Iterable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import TypeAlias

import msgspec

from tilework.errors import ArgumentError, FormatError, NotFoundError, TileworkError
from tilework.llm.chat import ChatTemplate
from tilework.llm.tokenizer import Tokenizer

SEQUENCE_TOKENS = 512
_FEWEST_TOKENS, _MOST_HELD_OUT = 32, 4

_GZIP_MARK = b"\x1f\x8b"
_NOT_SPACE = re.compile(r"\S")


class Turn(msgspec.Struct):
    role: str
    content: str | None = None


class Record(msgspec.Struct):
    """A text or a conversation. Other fields are ignored."""

    text: str | None = None
    messages: list[Turn] | None = None


Document: TypeAlias = str | list[Turn]


def sample_documents() -> list[Document]:
    """The varied text that comes with Tilework."""
    source = resources.files(__package__).joinpath("sample.toml").read_text("utf-8")
    return _documents(tomllib.loads(source)["documents"])


def read_documents(path: Path) -> list[Document]:
    """From plain text, or from a .json or .jsonl file of strings or records. It may be gzipped."""
    text = _decode(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in (".json", ".jsonl", ".ndjson"):
        return [text]
    try:
        return _documents(_json_items(text))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise FormatError(
            f"Cannot read {path}: {error}. Give strings, or objects with a `text` or with "
            "`messages`, in one list or one to a line."
        ) from error


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NotFoundError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        data = gzip.decompress(data) if data.startswith(_GZIP_MARK) else data
        text = data.decode(json.detect_encoding(data))
        if "\0" in text:
            raise ValueError("it holds zero bytes")
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise FormatError(f"{path} is not Unicode text: {error}. Save it as UTF-8.") from error
    # Files that were joined have a byte order mark each.
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def _json_items(text: str) -> list[object]:
    """Tools write JSON lines under either suffix."""
    decoder, items, end = json.JSONDecoder(), [], 0
    # Decoded in place, so that an error gives its line in the file.
    while start := _NOT_SPACE.search(text, end):
        item, end = decoder.raw_decode(text, start.start())
        items.append(item)
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _documents(items: list[object]) -> list[Document]:
    documents: list[Document] = []
    for number, item in enumerate(msgspec.convert(items, list[str | Record]), 1):
        document = item if isinstance(item, str) else item.messages or item.text
        if document is None:
            raise ValueError(f"record {number} has no text")
        documents.append(document)
    return documents


def token_sequences(
    documents: Iterable[Document],
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
    context: int,
    most: int,
) -> list[list[int]]:
    """The first `most` tokens of the documents, run together and cut to fit the context."""
    start, tokens = tokenizer.encode(""), list[int]()
    for document in documents:
        text = document if isinstance(document, str) else _render(document, template)
        # No token is long enough for the rest of a huge file to be needed.
        text = text[: 32 * most].strip()
        tokens += tokenizer.encode(f"{text}\n\n", add_special_tokens=False) if text else []
        if len(tokens) >= most:
            break
    del tokens[most:]
    length = min(SEQUENCE_TOKENS, context)
    start = start[: length - 1]
    step = length - len(start)
    return [start + tokens[first : first + step] for first in range(0, len(tokens), step)]


def hold_out(sequences: list[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    """Those to calibrate on, and about a tenth, from all over the text, to measure with."""
    count = sum(map(len, sequences))
    if count < _FEWEST_TOKENS or len(sequences[0]) < 4:
        raise ArgumentError(
            f"The calibration text has {count} tokens. Give at least {_FEWEST_TOKENS}."
        )
    if len(sequences) == 1:
        return [sequences[0][: count // 2]], [sequences[0][count // 2 :]]
    parts = min(len(sequences) // 10 or 1, _MOST_HELD_OUT)
    held = [(2 * part + 1) * (len(sequences) - 1) // (2 * parts) for part in range(parts)]
    return [x for i, x in enumerate(sequences) if i not in held], [sequences[i] for i in held]


def _render(turns: list[Turn], template: ChatTemplate | None) -> str:
    messages = [{"role": turn.role, "content": turn.content or ""} for turn in turns]
    # A template may refuse a conversation, such as one with a system message.
    with suppress(TileworkError):
        if template is not None and len(messages) > 1 and messages[-1]["role"] == "assistant":
            return template.render(messages[:-1]) + messages[-1]["content"]
        if template is not None:
            return template.render(messages)
    return "\n".join(f"{x['role'].capitalize()}: {x['content']}" for x in messages)
