"""Whether quantizing went well. A kernel cannot raise, so its scales have to tell."""

from tilework.dtypes import Quantized, is_finite, storage_bytes
from tilework.ir import Shape, evaluate
from tilework.runtime.memory import Buffer, HostBuffer


def has_finite_scales(buffer: Buffer, dtype: Quantized, shape: Shape) -> bool:
    size = dtype.scale_bytes(shape) if dtype.format.outer else storage_bytes(dtype, shape)
    nbytes = evaluate(size, {})
    data = buffer.array[:nbytes] if isinstance(buffer, HostBuffer) else buffer.read(nbytes)
    return is_finite(data, dtype.format)
