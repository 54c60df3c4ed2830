"""Tokenizing a chat so that only its template can write special tokens."""

import functools
import json
import re
from typing import Any

from tilework.errors import NotFoundError
from tilework.formats.checkpoint import TOKENIZER, Checkpoint
from tilework.llm.tokenizer import Tokenizer, check_unicode, load_backend

# A code point that Unicode reserves for a program's own use, and that no text should hold.
_BREAK = "\ufdd0"


class LiteralTokenizer(Tokenizer):
    """`escaped` breaks up each special token's text, and `encode` joins it again as plain text.

    A tokenizer finds special tokens before it normalizes, so the joining is a normalizer. The text
    stays in one piece, which matters to those that treat the start of a piece specially.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._path = checkpoint.source(TOKENIZER)
        if (text := checkpoint.text(TOKENIZER)) is None:
            raise NotFoundError(f"The model in {checkpoint.folder} has no {TOKENIZER}. Add one.")
        self._description = json.loads(text)
        self._specials = [x for x in self._description.get("added_tokens", ()) if x["special"]]
        self.special_ids: set[int] = {x["id"] for x in self._specials}
        texts = (re.escape(x["content"]) for x in self._specials)
        self._special_start = re.compile(f"(?={'|'.join(texts) or '(?!)'}).", re.DOTALL)

    def escaped(self, value: Any) -> Any:
        """A copy of a JSON value, in none of whose strings a special token is found."""
        match value:
            case str():
                return self._special_start.sub(rf"\g<0>{_BREAK}", value)
            case list():
                return [self.escaped(item) for item in value]
            case dict():
                return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return value

    def encode_chat(self, text: str) -> list[int]:
        """A template writes the start token itself, if the model wants one."""
        check_unicode("The conversation", text)
        if _BREAK not in text:
            return self.encode(text, add_special_tokens=False)
        return list(self._joining.encode(text, add_special_tokens=False).ids)

    @functools.cached_property
    def _joining(self) -> Any:
        for token in self._specials:
            token["normalized"] = False
        join = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        steps = [step for step in (join, self._description.get("normalizer")) if step]
        normalizer = {"type": "Sequence", "normalizers": steps}
        return load_backend(json.dumps(self._description | {"normalizer": normalizer}), self._path)
