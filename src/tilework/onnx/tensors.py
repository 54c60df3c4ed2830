"""A model's stored tensors, as NumPy arrays."""

import math

import numpy as np
import onnx

from tilework.dtypes import Array, from_storage
from tilework.errors import FormatError
from tilework.onnx.source import Source
from tilework.onnx.types import element_type
from tilework.runtime.host import usable_memory


def read_tensor(tensor: onnx.TensorProto, source: Source) -> Array:
    dtype, shape = element_type(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise _damaged(tensor, f"its shape is {list(shape)}")
    nbytes = dtype.nbytes(math.prod(shape))
    if tensor.data_location == tensor.EXTERNAL:
        data = _read_external(tensor, nbytes, source)
    elif tensor.HasField("raw_data"):
        data = np.frombuffer(tensor.raw_data, np.uint8)
    else:
        try:
            return onnx.numpy_helper.to_array(tensor)
        except ValueError:
            raise _damaged(tensor, f"its values do not fill {list(shape)}") from None
    if data.size != nbytes:
        raise _damaged(tensor, f"{dtype}{list(shape)} takes {nbytes} bytes, not {data.size}")
    return from_storage(data, dtype, shape)


def read_sparse(tensor: onnx.SparseTensorProto, source: Source) -> Array:
    values, indices = read_tensor(tensor.values, source), read_tensor(tensor.indices, source)
    if math.prod(tensor.dims) * values.itemsize > usable_memory():
        raise _damaged(tensor.values, f"{list(tensor.dims)} is more than the memory holds")
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        flat = np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim > 1 else indices
        dense.reshape(-1)[flat] = values
    except (ValueError, IndexError, TypeError):
        raise _damaged(tensor.values, f"its indices do not fit {list(tensor.dims)}") from None
    return dense


def _read_external(tensor: onnx.TensorProto, nbytes: int, source: Source) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = source.external(entries.get("location", ""))
    offset, length = entries.get("offset", "0"), entries.get("length", str(nbytes))
    data = file.read()
    if not (offset.isdecimal() and length.isdecimal() and int(offset) + int(length) <= data.size):
        raise _damaged(tensor, f"{length} bytes from {offset} on do not lie inside {file.path}")
    return data[int(offset) :][: int(length)]


def _damaged(tensor: onnx.TensorProto, reason: str) -> FormatError:
    return FormatError(f"The tensor {tensor.name!r} is damaged: {reason}. Export the model again.")
