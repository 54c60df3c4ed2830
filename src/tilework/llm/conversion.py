"""One stored tensor to the bytes that a Program's kernels read, by Tilework's own kernels."""

import numpy as np

import tilework.tensor as tw
from tilework import compiler
from tilework.dtypes import Quantized
from tilework.errors import ArgumentError, FormatError
from tilework.formats.safetensors import StoredTensor
from tilework.runtime import Buffer, BufferSpec, Device
from tilework.tensor import Tensor


def convert(stored: StoredTensor, spec: BufferSpec, device: Device, *, transposed: bool) -> Buffer:
    # Copied, because a file need not align its tensors.
    x = Tensor.from_storage(
        np.frombuffer(stored.read(), np.uint8), stored.shape, stored.dtype, device
    )
    if transposed:
        x = x.T
    if isinstance(spec.dtype, Quantized):
        try:
            x = tw.quantize(x, spec.dtype.format)
        except ArgumentError as error:
            raise FormatError(f"{stored.key} in {stored.path}: {error}") from error
    else:
        x = tw.astype(x, spec.dtype)
    return x.buffer if spec.packing is None else compiler.pack(x.buffer, spec, device)
