"""An embedding model as one Program, over a flat batch of tokens from any number of texts."""

import functools
from collections.abc import Sequence
from itertools import chain

import numpy as np

import tilework.tensor as tw
from tilework.dtypes import Array, Quantized
from tilework.formats.digests import check_unchanged
from tilework.formats.pipeline import Pipeline
from tilework.models.encoder import Texts
from tilework.models.sentences import SentenceModel
from tilework.models.sources import read_tensor
from tilework.ops.registry import registry_fingerprint
from tilework.runtime import Device, DiskCache, default_device, source_fingerprint
from tilework.tensor import Tensor, TensorSpec
from tilework.tensor.compiling.frozen import Frozen

_TOKENS = TensorSpec((tw.symbol("tokens"),), tw.int32)
# The fields of `Texts`, then each text's first token that is pooled.
_INPUTS = (
    _TOKENS,
    _TOKENS,
    TensorSpec((tw.symbol("texts") + 1,), tw.int32),
    TensorSpec((tw.symbol("texts"),), tw.int32),
)


class Network:
    """The first load compiles it and packs its weights. Later ones map both from the disk."""

    def __init__(
        self, pipeline: Pipeline, precision: str, device: Device, threads: int | None
    ) -> None:
        model, identity = SentenceModel(pipeline), pipeline.identity()
        self.dimension, self.context = model.dimension, model.encoder.context
        key = DiskCache.key(
            "embedder",
            source_fingerprint(),
            registry_fingerprint(),
            device.identity,
            identity,
            precision,
        )

        # If the disk fails, the entry is written a second time.
        @functools.cache
        def compiled() -> Frozen:
            frozen = _compile(model, precision, device)
            check_unchanged(identity, pipeline.identity())
            return frozen

        entry = DiskCache.instance().map_or_build(key, lambda file: compiled().write(file))
        self.frozen = Frozen.open(*entry, device, threads)

    def __call__(self, texts: Sequence[Sequence[int]], skipped: int) -> Array:
        """Pooling leaves out each text's first `skipped` tokens, but never its last one."""
        lengths = [len(tokens) for tokens in texts]
        starts = np.cumsum([0, *lengths])
        tokens = np.fromiter(chain.from_iterable(texts), np.int32, starts[-1])
        places = np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)
        firsts = np.minimum(starts[:-1] + skipped, starts[1:] - 1)
        arrays = (np.asarray(x, np.int32) for x in (tokens, places, starts, firsts))
        device = self.frozen.device
        (vectors,) = self.frozen(
            *(Tensor.from_storage(x, x.shape, tw.int32, device) for x in arrays)
        )
        return vectors.numpy()


def _compile(model: SentenceModel, precision: str, device: Device) -> Frozen:
    stored = model.stored()

    def forward(inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
        model.load_parameters(dict(zip(stored, map(_widened, weights), strict=True)))
        *texts, firsts = inputs
        return [model(Texts(*texts), firsts)]

    with default_device(device):
        weights = [read_tensor(tensor) for tensor in stored.values()]
    return Frozen.compile(forward, _INPUTS, weights, device=device, precision=precision)


def _widened(x: Tensor) -> Tensor:
    """The precision that was asked for decides how weights are held, not the checkpoint."""
    return tw.dequantize(x) if isinstance(x.dtype, Quantized) else x.astype(tw.float32)
