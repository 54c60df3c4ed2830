"""OpenAI's embeddings."""

import base64
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from tilework.llm import Embedder
from tilework.server.refusals import Refusal
from tilework.server.translation import Count, Strict, check_model, parse, unsupported

# A long list is embedded in parts, between which other requests get their turn.
_PART_TEXTS = 16


class _Body(Strict, kw_only=True):
    model: str | None = None
    input: str | Annotated[list[Any], msgspec.Meta(min_length=1, max_length=2048)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    user: str | None = None


class Embeddings:
    """One request. All of its methods are for threads other than the event loop's."""

    def __init__(self, data: bytes, embedder: Embedder, name: str) -> None:
        body = parse(data, _Body, {})
        self._name = check_model(body.model, [name])
        if body.dimensions not in (None, embedder.dimension):
            raise unsupported("dimensions", f"other than the model's {embedder.dimension}")
        self._texts = [body.input] if isinstance(body.input, str) else body.input
        if not all(isinstance(text, str) for text in self._texts):
            # Clients that send token ids take them from one of OpenAI's own tokenizers.
            raise unsupported("input", "as token ids or other values", "Send text.")
        if not all(self._texts):
            raise Refusal(400, "`input` has an empty text. Leave it out.", param="input")
        self._embedder, self._is_base64 = embedder, body.encoding_format == "base64"
        self._items: list[msgspec.Raw] = []
        self.tokens = 0

    def parts(self) -> Iterator[Sequence[str]]:
        for start in range(0, len(self._texts), _PART_TEXTS):
            yield self._texts[start : start + _PART_TEXTS]

    def embed(self, texts: Sequence[str]) -> None:
        """Take the next of the parts."""
        self.tokens += sum(self._embedder.count_tokens(texts))
        for vector in self._embedder.embed(texts):
            values = base64.b64encode(vector).decode() if self._is_base64 else vector.tolist()
            item = {"object": "embedding", "index": len(self._items), "embedding": values}
            self._items.append(msgspec.Raw(msgspec.json.encode(item)))

    def whole(self) -> object:
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return {"object": "list", "data": self._items, "model": self._name, "usage": usage}
