"""The model that is to be converted."""

from collections.abc import Sequence

import tilework.tensor as tw
from tilework.dtypes import DType, ElementType
from tilework.formats.checkpoint import Checkpoint
from tilework.llm.calibration.text import Document, token_sequences
from tilework.llm.chat import read_chat_template
from tilework.llm.tokenizer import Tokenizer
from tilework.models import read_model
from tilework.models.lora import UP
from tilework.models.sources import read_tensor
from tilework.tensor import Tensor


class Source:
    """A checkpoint's model and its parameters, each read onto the default device when asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.model, self.stored = read_model(checkpoint)

    def read(self, name: str) -> Tensor:
        x = read_tensor(self.stored[name])
        return x.T if self.is_transposed(name, x.dtype) else x

    def read_base(self, name: str) -> Tensor:
        """With adapters silent, weights round as they did when an adapter was trained over them."""
        return tw.zeros_like(self.read(name)) if name.endswith(UP) else self.read(name)

    def is_transposed(self, name: str, dtype: ElementType) -> bool:
        return name.endswith(self.model.transposed_keys) and isinstance(dtype, DType)

    def sequences(self, documents: Sequence[Document], most: int) -> list[list[int]]:
        checkpoint, model = self.checkpoint, self.model
        tokenizer, template = Tokenizer(checkpoint), read_chat_template(checkpoint)
        sequences = token_sequences(documents, tokenizer, template, model.geometry.context, most)
        # A tokenizer may have special tokens that the model has no row for.
        vocabulary = self.stored[model.embedding_key].shape[0]
        known = ([token for token in tokens if token < vocabulary] for tokens in sequences)
        return [tokens for tokens in known if tokens]
