"""A model runs as a chain of stages, each at most one Program. These are their records on disk.

Most models are one stage. A stage ends early where the host must see a value: a size or a condition
that depends on data, or the turn of a loop.
"""

from typing import Any

import msgspec
import numpy as np

from tilework.dtypes import Array, DType, from_numpy_dtype, to_numpy_dtype, to_storage
from tilework.ir import Dim, Expr, Shape, TensorType, encode_hook, evaluate
from tilework.onnx.sizes import Derived, Guard
from tilework.runtime import Device
from tilework.tensor import Tensor
from tilework.tensor.lazy.stream import leaf

SEED_TYPE = TensorType((), DType.INT64)


class Known(msgspec.Struct, frozen=True, tag=True):
    """A small value that no Program computes: a constant, or sizes."""

    dtype: DType
    shape: tuple[int, ...]
    items: tuple[bool | int | float | Expr, ...]

    @classmethod
    def of(cls, array: Array, dtype: DType) -> "Known":
        return cls(dtype, array.shape, tuple(array.reshape(-1).tolist()))

    def to_array(self, sizes: dict[str, int] | None = None) -> Array:
        """With symbols left as objects, unless `sizes` gives their values."""
        items: Any = self.items
        if sizes is not None:
            items = [evaluate(x, sizes) if isinstance(x, Expr) else x for x in items]
        is_symbolic = any(isinstance(x, Expr) for x in items)
        dtype = object if is_symbolic else to_numpy_dtype(self.dtype)
        return np.array(items, dtype).reshape(self.shape)


class Frame(msgspec.Struct, frozen=True):
    """An instruction whose body is being run, with all that shapes the body."""

    index: int
    choice: tuple[int, ...] = ()
    types: tuple[TensorType | None, ...] = ()
    # Whether the instruction itself runs again after its body.
    repeats: bool = False
    # Whether the body is the loop of a row that called `scan`.
    is_scan: bool = False


class State(msgspec.Struct, frozen=True):
    """A place in the model, and what is known of the values that the rest of it needs."""

    frames: tuple[Frame, ...]
    index: int
    values: dict[str, TensorType | Known]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self, enc_hook=encode_hook, order="deterministic")

    def evaluated(self, sizes: dict[str, int]) -> "State":
        """With numbers for the symbols in its values."""
        values = {
            name: Known.of(x.to_array(sizes), x.dtype)
            if isinstance(x, Known)
            else TensorType(tuple(evaluate(size, sizes) for size in x.shape), x.dtype)
            for name, x in self.values.items()
        }
        return State(self.frames, self.index, values)


class Read(msgspec.Struct, frozen=True, tag=True):
    """The host reads a tensor. Its integers become symbols, unless they must be `exact`."""

    name: str
    exact: bool


class Collect(msgspec.Struct, frozen=True, tag=True):
    """The host stacks what the turns of a loop gave. If there were none, `item` tells the type."""

    name: str
    item: TensorType


class Finish(msgspec.Struct, frozen=True, tag=True):
    """The model's outputs are these values."""

    names: tuple[str, ...]


class Stage(msgspec.Struct, frozen=True):
    # It serves a run only if these hold.
    assumptions: tuple[Guard | Derived, ...]
    # The Program takes these tensors, then an empty one with the `symbols` as its sizes if there
    # are any, and then a seed if it `is_random`.
    inputs: tuple[str, ...]
    symbols: tuple[str, ...]
    is_random: bool
    outputs: tuple[str, ...]
    # The tensors that pass by the Program, from their new names to their old.
    kept: dict[str, str]
    # A loop's turn ends with these new values for its symbols, and these items for `Collect`.
    rebound: dict[str, Dim]
    items: dict[str, TensorType]
    after: State
    request: Read | Collect | Finish | None


def carrier_type(sizes: Shape) -> TensorType:
    """A tensor of no bytes, which gives a Program the values of symbols."""
    return TensorType((*sizes, 0), DType.UINT8)


def wrap(array: Array, device: Device) -> Tensor:
    """A tensor that shares the array's memory if it can, for use before the array next changes."""
    dtype = from_numpy_dtype(array.dtype)
    data = to_storage(array, dtype) if dtype.is_packed else array
    buffer = device.device_memory.wrap(data if data.flags.aligned else data.copy())
    return Tensor(leaf(TensorType(array.shape, dtype), device, buffer))
