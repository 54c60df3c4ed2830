"""A checkpoint's tensors in the types that a model is to run in, by Tilework's own kernels."""

from collections.abc import Iterator, Mapping

import numpy as np

import tilework.tensor as tw
from tilework.dtypes import DType, ElementType, Quantized
from tilework.errors import ArgumentError, FormatError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.safetensors import StoredTensor
from tilework.models import LanguageModel, read_model
from tilework.tensor import Tensor


def convert_weights(
    checkpoint: Checkpoint, types: Mapping[str, ElementType]
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter in its type, one at a time. The CPU converts, so all devices get the same."""
    model, stored = read_model(checkpoint)
    for name, dtype in types.items():
        yield name, _convert(read_weight(model, name, stored[name]), dtype, stored[name])


def read_weight(model: LanguageModel, name: str, stored: StoredTensor) -> Tensor:
    # Copied, because a file need not align its tensors.
    data = np.frombuffer(stored.read(), np.uint8)
    x = Tensor.from_storage(data, stored.shape, stored.dtype, "cpu")
    return x.T if name.endswith(model.transposed_keys) and isinstance(x.dtype, DType) else x


def _convert(x: Tensor, dtype: ElementType, stored: StoredTensor) -> Tensor:
    if x.dtype == dtype:
        return x
    if isinstance(x.dtype, Quantized):
        x = tw.dequantize(x)
    if isinstance(dtype, DType):
        return x.astype(dtype)
    try:
        return tw.quantize(x, dtype.format, axis=dtype.axis)
    except ArgumentError as error:
        raise FormatError(f"{stored.key} in {stored.path}: {error}") from error
