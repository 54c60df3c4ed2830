"""From a name to a model that embeds texts.

The tensor library and the models are imported only when one is loaded.
"""

import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import TYPE_CHECKING

import numpy as np

from tilework.dtypes import Array
from tilework.errors import ArgumentError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.hub import open_checkpoint
from tilework.formats.pipeline import Pipeline, read_pipeline
from tilework.llm.embedding.tokenizer import TextTokenizer
from tilework.llm.options import check_integer
from tilework.llm.tokenizer import check_unicode
from tilework.runtime import Device, DeviceId, get_device

if TYPE_CHECKING:
    from tilework.llm.embedding.network import Network

# Enough rows to pay for reading the weights, and few enough for activations to stay in the cache.
CHUNK_TOKENS = 2048


class Embedder:
    """Made by `load_embedder`. Several threads may use it at once."""

    def __init__(self, pipeline: Pipeline, network: "Network") -> None:
        self._pipeline, self._network = pipeline, network
        self._tokenizer = TextTokenizer(pipeline, network.context)

    @property
    def dimension(self) -> int:
        """The length of each vector."""
        return self._network.dimension

    @property
    def max_tokens(self) -> int:
        """A text is truncated to this many tokens, the special ones included."""
        return self._tokenizer.max_tokens

    @property
    def prompts(self) -> dict[str, str]:
        """The checkpoint's prompts, by name."""
        return self._pipeline.prompts

    def __repr__(self) -> str:
        return f"<Embedder of up to {self.max_tokens} tokens in {self.dimension} dimensions>"

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> Array:
        """FP32 vectors: [texts, dimension], or [dimension] for one string.

        Args:
            prompt: Comes before each text. By default it is the checkpoint's default, if any.
            prompt_name: Chooses one of `prompts` instead.
        """
        listed, prompt = _listed(texts), self._prompt(prompt, prompt_name)
        pools_all = self._pipeline.pooling.include_prompt
        skipped = 0 if pools_all else self._tokenizer.prompt_length(prompt)
        vectors, done = np.empty((len(listed), self.dimension), np.float32), 0
        for chunk in _chunks(self._tokenizer.encode(prompt + text) for text in listed):
            vectors[done : done + len(chunk)] = self._network(chunk, skipped)
            done += len(chunk)
        return vectors[0] if isinstance(texts, str) else vectors

    def count_tokens(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
    ) -> list[int]:
        """How many tokens `embed` runs for each text: the prompt's and the special ones too."""
        prompt = self._prompt(prompt, prompt_name)
        return [len(self._tokenizer.encode(prompt + text)) for text in _listed(texts)]

    def _prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise ArgumentError("Both prompt and prompt_name are given. Leave one out.")
            _check_text("prompt", prompt)
            return prompt
        name = self._pipeline.model.default_prompt_name if name is None else name
        if name not in (None, *self.prompts):
            raise ArgumentError(f"Unknown prompt {name!r}. Use one of {', '.join(self.prompts)}.")
        return "" if name is None else self.prompts[name]


def _listed(texts: str | Iterable[str]) -> list[str]:
    """All are checked before any is embedded, so that a bad one wastes no work."""
    if not np.iterable(texts) or isinstance(texts, bytes | bytearray | Mapping | Set):
        raise ArgumentError(f"texts is {reprlib.repr(texts)}. Pass a string, or a list of them.")
    listed = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(listed):
        _check_text(f"Text {index}", text)
    return listed


def _check_text(name: str, text: object) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"{name} is {reprlib.repr(text)}. Pass a string.")
    check_unicode(name, text)


def _chunks(texts: Iterable[list[int]]) -> Iterator[list[list[int]]]:
    """Whole texts, in order, until they come to `CHUNK_TOKENS`."""
    chunk, total = [], 0
    for index, tokens in enumerate(texts):
        if not tokens:
            raise ArgumentError(
                f"Text {index} has no tokens, since this model's tokenizer adds no special ones. "
                "Leave it out."
            )
        chunk.append(tokens)
        total += len(tokens)
        if total >= CHUNK_TOKENS:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def load_embedder(
    name: str | os.PathLike[str],
    *,
    precision: str = "fp32",
    device: str | DeviceId | Device | None = None,
    threads: int | None = None,
    revision: str | None = None,
) -> Embedder:
    """Load a sentence-transformers model, or a plain encoder, from the hub or from a folder.

    The first load compiles the model and packs its weights; later ones map both from disk.

    Args:
        precision: That of the matrix products: `fp32`, `bf16` or `int8`.
        device: By default `TILEWORK_DEVICE`, or else the CPU.
        threads: By default, one for each physical core that the process may use.
        revision: A branch, tag or commit on the hub.
    """
    from tilework.llm.embedding.network import Network
    from tilework.models.sentences import SentenceModel
    from tilework.tensor.compiling.frozen import check_precision

    def vet(checkpoint: Checkpoint) -> None:
        SentenceModel(read_pipeline(checkpoint))

    precision, device = check_precision(precision), get_device(device)
    threads = None if threads is None else check_integer("threads", threads, 1)
    pipeline = read_pipeline(open_checkpoint(name, revision, vet))
    return Embedder(pipeline, Network(pipeline, precision, device, threads))
