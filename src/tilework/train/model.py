"""A language model as a module that gives its loss. It is the model that generates text."""

import os
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilework import nn
from tilework.formats.adapters import AdapterConfig
from tilework.formats.checkpoint import Checkpoint
from tilework.models import LanguageModel
from tilework.tensor import Tensor
from tilework.train import saving
from tilework.train.batches import IGNORED, Batch


@dataclass(frozen=True)
class PackedTexts:
    """In place of a KV cache: every key is at hand, and each text sees only itself."""

    starts: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return nn.ragged_attention(q, k, v, self.starts, causal=True, **options)


class Trainable(nn.Module):
    """Made by `load`. Its trainable parameters are in FP32."""

    def __init__(
        self, model: LanguageModel, checkpoint: Checkpoint, adapter: AdapterConfig | None
    ) -> None:
        self.model, self._checkpoint, self._adapter = model, checkpoint, adapter

    def loss(self, batch: Batch) -> Tensor:
        """The mean cross-entropy of the batch's targets."""
        model = self.model
        caches = [PackedTexts(batch.starts)] * model.geometry.layers
        hidden = model(batch.tokens, batch.positions, caches, batch.rows)
        output = model.named_parameters()[model.output_key]
        return nn.linear_cross_entropy(
            hidden, output, batch.targets, softcap=model.logit_cap, ignore_index=IGNORED
        )

    def save(self, folder: str | os.PathLike[str], *, end_tokens: Set[int] = frozenset()) -> None:
        """As transformers saves a model, or PEFT an adapter. `end_tokens` join the model's own."""
        path = Path(os.path.expanduser(folder))
        saving.save(path, self.model, self._checkpoint, self._adapter, end_tokens)
