"""From a name to a model that can be trained."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import tilework.tensor as tw
from tilework.dtypes import DType, ElementType
from tilework.errors import ArgumentError, UnsupportedError
from tilework.formats.adapters import AdapterConfig
from tilework.formats.hub import portable_name
from tilework.llm.calibration.source import Source
from tilework.llm.conversion import convert
from tilework.llm.loading import check_progress, open_model
from tilework.llm.modes import WEIGHT_MODES
from tilework.llm.options import Progress, check_flag
from tilework.llm.tracing import weight_types
from tilework.models import LanguageModel, lora, read_model
from tilework.runtime import Device, default_device, get_device
from tilework.tensor import Tensor
from tilework.tensor.tensor import DeviceLike
from tilework.train.model import Trainable
from tilework.train.settings import Arguments, Settings, parse_settings


def load(
    name: str | os.PathLike[str],
    *,
    lora: bool = False,
    rank: int | None = None,
    alpha: float | None = None,
    targets: Sequence[str] | None = None,
    weights: str = "auto",
    seed: int = 0,
    recompute: bool = False,
    revision: str | None = None,
    device: DeviceLike = None,
    progress: Progress | None = None,
) -> Trainable:
    """A language model for a training loop of one's own. The options are those of `finetune`."""
    settings = parse_settings(
        Arguments(lora=lora, rank=rank, alpha=alpha, targets=targets, weights=weights, seed=seed)
    )
    check_flag("recompute", recompute)
    device, progress = get_device(device), check_progress(progress)
    return Blueprint(name, revision, settings).build(device, progress, recompute=recompute)


class Blueprint:
    """All that the files' headers tell of a model to be trained. Only `build` reads a weight."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None, settings: Settings
    ) -> None:
        self.checkpoint, self.settings = open_model(name, revision), settings
        self._source = Source(self.checkpoint)
        stored = self._source.stored
        if any(key.endswith(lora.DOWN) for key in stored):
            raise UnsupportedError(f"{name} has a LoRA adapter already. Name its base model.")
        # Calibration runs the source's own model, and leaves it without weights.
        self.model, _ = read_model(self.checkpoint)
        self.vocabulary = stored[self.model.embedding_key].shape[0]
        # The types of the weights that are not trained.
        self.frozen: dict[str, ElementType] = {}
        self._adapter, self._adapted = None, dict[str, str]()
        if settings.lora:
            self.frozen = weight_types(self.model, stored, WEIGHT_MODES[settings.weights])
            self._adapted = _targets(self.model, settings.targets)
            self._adapter = AdapterConfig(
                lora_alpha=settings.alpha or settings.rank,
                base_model_name_or_path=portable_name(name),
                revision=revision,
            )
            lora.adapt(self.model, dict.fromkeys(self._adapted, settings.rank), self._adapter)
        self.shapes: Mapping[str, Any] = {
            key: x.shape for key, x in self.model.named_parameters().items()
        }

    def build(self, device: Device, progress: Progress, *, recompute: bool) -> Trainable:
        types = self.frozen or dict.fromkeys(self.shapes, DType.FP32)
        stage = f"{'Reading' if self.settings.weights == 'auto' else 'Converting'} the weights"
        weights: dict[str, Tensor] = {}
        progress(stage, 0)
        # So that all devices get the same values.
        with default_device("cpu"):
            for name, x in convert(self._source, types):
                tw.evaluate(x)
                weights[name] = x.to_device(device)
                progress(stage, len(weights) / len(types))
            get_device().device_memory.trim()
        self.model.load_parameters(weights | dict(self._new_adapters(device)))
        if self.frozen:
            self.model.freeze().unfreeze(f"*{lora.DOWN}", f"*{lora.UP}")
        self.model.recomputes = recompute
        return Trainable(self.model, self.checkpoint, self._adapter)

    def _new_adapters(self, device: Device) -> Iterator[tuple[str, Tensor]]:
        """As PEFT starts them. The parts of a fused projection share their first matrix."""
        random = np.random.default_rng(self.settings.seed)
        downs: dict[str, Tensor] = {}
        for name, saved in self._adapted.items():
            rank, inputs = self.shapes[name + lora.DOWN]
            if saved not in downs:
                values = random.uniform(-1, 1, (rank, inputs)) * inputs**-0.5
                downs[saved] = tw.asarray(values.astype(np.float32), device=device)
            zeros = np.zeros(self.shapes[name + lora.UP], np.float32)
            yield name + lora.DOWN, downs[saved]
            yield name + lora.UP, tw.asarray(zeros, device=device)


def _targets(model: LanguageModel, targets: Sequence[str] | None) -> dict[str, str]:
    """The layers to adapt, each with its name in transformers."""
    layers = {
        name: saved
        for name, saved in lora.projections(model).items()
        # A router is no linear layer in transformers.
        if not f"{name}.weight".endswith(model.unquantized_keys)
    }
    if targets is None:
        return layers
    for target in targets or [""]:
        if not any(saved.endswith(f".{target}") for saved in layers.values()):
            known = ", ".join(dict.fromkeys(x.rpartition(".")[2] for x in layers.values()))
            raise ArgumentError(f"The model has no layer {target!r} to adapt. Choose from {known}.")
    endings = tuple(f".{target}" for target in targets)
    return {name: saved for name, saved in layers.items() if saved.endswith(endings)}
