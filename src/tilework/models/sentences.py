"""A sentence-transformers model: an encoder, its pooling, and the steps after that."""

from collections.abc import Callable

import tilework.tensor as tw
from tilework import nn
from tilework.errors import FormatError, UnsupportedError
from tilework.formats import pipeline
from tilework.formats.checkpoint import CONFIG, Checkpoint
from tilework.formats.pipeline import Pipeline, PoolingMode
from tilework.formats.stored import StoredTensor
from tilework.models.base import Architecture
from tilework.models.catalog import build_encoder, find_parameters
from tilework.models.encoder import Texts
from tilework.tensor import Tensor
from tilework.tensor.tensor import apply

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": lambda x: x,
    "Tanh": tw.tanh,
    "ReLU": nn.relu,
    "GELU": nn.gelu,
    "SiLU": nn.silu,
    "Sigmoid": nn.sigmoid,
}
# As in PyTorch, so that a vector of zeros stays one.
_LEAST_LENGTH = 1e-12


class Dense(Architecture):
    def __init__(self, config: pipeline.Dense) -> None:
        package, _, name = config.activation_function.rpartition(".")
        if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
            raise UnsupportedError(
                f"A Dense module asks for the activation {config.activation_function!r}. "
                f"Choose a model that uses one of torch.nn's {', '.join(_ACTIVATIONS)}."
            )
        sizes = config.in_features, config.out_features
        self.linear = nn.Linear(*sizes, config.bias)
        projects = config.use_residual and config.in_features != config.out_features
        self.residual = nn.Linear(*sizes, bias=False) if projects else None
        self.activation, self.use_residual = _ACTIVATIONS[name], config.use_residual

    def __call__(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y + (self.residual(x) if self.residual else x) if self.use_residual else y


class LayerNorm(Architecture):
    def __init__(self, config: pipeline.LayerNorm) -> None:
        self.norm = nn.LayerNorm(config.dimension)

    def __call__(self, x: Tensor) -> Tensor:
        return self.norm(x)


def _normalize(x: Tensor) -> Tensor:
    return x / tw.maximum(tw.sqrt(tw.sum(x * x, axis=1, keepdims=True)), _LEAST_LENGTH)


class SentenceModel(nn.Module):
    """It is built from the small files alone. `stored` finds its weights."""

    def __init__(self, config: Pipeline) -> None:
        self.encoder = build_encoder(config.encoder)
        self.steps: list[Callable[[Tensor], Tensor]] = []
        self._config = config
        width = self.encoder.width * len(config.pooling.modes)
        for step, folder in config.steps:
            match step:
                case pipeline.Dense():
                    _expect_width(width, step.in_features, folder)
                    self.steps.append(Dense(step))
                    width = step.out_features
                case pipeline.LayerNorm():
                    _expect_width(width, step.dimension, folder)
                    self.steps.append(LayerNorm(step))
                case pipeline.Normalize():
                    self.steps.append(_normalize)
        self.dimension = min(width, config.model.truncate_dim or width)

    def stored(self) -> dict[str, StoredTensor]:
        """What the checkpoint holds for each of `named_parameters`."""
        parts: dict[str, tuple[Architecture, Checkpoint]] = {
            "encoder": (self.encoder, self._config.encoder)
        }
        for index, step in enumerate(self.steps):
            if isinstance(step, Architecture):
                parts[f"steps.{index}"] = step, self._config.steps[index][1]
        return {
            f"{prefix}.{name}": tensor
            for prefix, (part, folder) in parts.items()
            for name, tensor in find_parameters(part, folder.tensors()).items()
        }

    def __call__(self, texts: Texts, firsts: Tensor) -> Tensor:
        """[texts, dimension]. Text b is pooled from token firsts[b] of the batch on."""
        modes, ends = self._config.pooling.modes, texts.starts[1:]
        if modes == ["cls"] and self._config.pooling.include_prompt:
            x = self.encoder(texts, first_only=True)
        else:
            states = self.encoder(texts)
            x = tw.concat(
                [_pool(mode, states, texts.places, firsts, ends) for mode in modes], axis=1
            )
        for step in self.steps:
            x = step(x)
        return x[:, : self.dimension]


def _expect_width(width: int, expected: int, folder: Checkpoint) -> None:
    if width != expected:
        raise FormatError(
            f"{folder.source(CONFIG)} asks for vectors of {expected} elements, but the module "
            f"before it gives {width}. Use the modules that came with this model."
        )


def _pool(mode: PoolingMode, x: Tensor, places: Tensor, firsts: Tensor, ends: Tensor) -> Tensor:
    """One row for each x[firsts[b] : ends[b]]."""

    def total(rows: Tensor) -> Tensor:
        return apply("sum_segments", rows, firsts, ends)

    counts = (ends - firsts).astype(tw.float32)[:, None]
    match mode:
        case "cls":
            return tw.take(x, firsts, axis=0)
        case "lasttoken":
            return tw.take(x, ends - 1, axis=0)
        case "max":
            return apply("max_segments", x, firsts, ends)
        case "mean":
            return total(x) / counts
        case "mean_sqrt_len_tokens":
            return total(x) / tw.sqrt(counts)
        case "weightedmean":
            weights = (places + 1).astype(tw.float32)[:, None]
            return total(x * weights) / total(weights)
