"""The lazy tensor."""

import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilework.dtypes import (
    Array,
    ElementType,
    Quantized,
    from_storage,
    storage_bytes,
)
from tilework.errors import ArgumentError, DTypeError, ShapeError, TraceError
from tilework.ir import (
    Dim,
    Graph,
    OperationIr,
    Scalar,
    TensorType,
    Traced,
    record_promoted,
    replay,
    tensor_type,
)
from tilework.runtime import Buffer, Device, DeviceId, get_device
from tilework.tensor import stream
from tilework.tensor.stream import Value

# A tensor's shape and dtype, without data.
TensorSpec: TypeAlias = TensorType
DeviceLike: TypeAlias = Device | DeviceId | str | None


class Tensor(Traced):
    """An immutable array on a device. Make one with `asarray`.

    An operation is checked and recorded at once, but runs only when a result is read, fused with
    the others that the result depends on.
    """

    __slots__ = ("__weakref__", "_type", "_value")

    def __init__(self, value: Value) -> None:
        self._type = value.tensor.type
        self._value: Value | None = value
        value.handle = weakref.ref(self)

    @classmethod
    def from_buffer(
        cls, buffer: Buffer, shape: Sequence[Dim], dtype: ElementType, device: DeviceLike = None
    ) -> "Tensor":
        """A tensor whose stored bytes are `buffer`, which nothing may write to afterwards."""
        spec = tensor_type(shape, dtype)
        nbytes = storage_bytes(dtype, spec.shape)
        if not isinstance(nbytes, int) or buffer.nbytes < nbytes:
            raise ShapeError(f"{spec} takes {nbytes} bytes, but the buffer has {buffer.nbytes}.")
        return cls(stream.leaf(spec, get_device(device), buffer))

    @classmethod
    def from_storage(
        cls, data: Array, shape: Sequence[Dim], dtype: ElementType, device: DeviceLike = None
    ) -> "Tensor":
        """A tensor whose stored bytes are a copy of `data`."""
        device = get_device(device)
        buffer = device.device_memory.allocate(data.nbytes, dtype)
        buffer.write(data)
        return cls.from_buffer(buffer, shape, dtype, device)

    @property
    def value(self) -> Value:
        if self._value is None:
            raise ArgumentError("This tensor was donated. Use the output that it became.")
        return self._value

    @property
    def type(self) -> TensorType:
        return self._type

    @property
    def device(self) -> Device | None:
        """None inside a trace, which runs wherever its arguments are."""
        return self.value.device

    @property
    def nbytes(self) -> Dim:
        return storage_bytes(self.dtype, self.shape)

    @property
    def buffer(self) -> Buffer:
        """Its stored bytes, computed now if they were pending. Do not write to them."""
        return stream.buffer_of(self.value)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> "Tensor":
        """A copy on `device`, made now, or this tensor if it is already there."""
        if stream is not None:
            raise ArgumentError("Each device has one stream. Leave out `stream`.")
        if self.device is None and device is not None:
            raise TraceError(
                "A traced function runs on the one device that its arguments are on. "
                "Move them before the call, or its results after it."
            )
        if self.device is None or self.device is (target := get_device(device)):
            return self
        return Tensor.from_buffer(copy_buffer(self.buffer, target), self.shape, self.dtype, target)

    def surrender(self) -> Buffer:
        """End this tensor, and return its bytes in a buffer that may be overwritten."""
        buffer, device, value = self.buffer, get_device(self.device), weakref.ref(self.value)
        self._value = None
        if value() is None:
            return buffer
        # A pending operation or a compiled function has yet to read it.
        self._value = value()
        copy = copy_buffer(buffer, device)
        self._value = None
        return copy

    def restore(self, value: Value) -> None:
        """Undo `surrender`."""
        self._value = value

    def apply(self, name: str, *operands: Any, **attributes: Any) -> "Tensor":
        return apply(name, *operands, **attributes)

    def call_graph(self, graph: Graph, arguments: Sequence["Tensor"]) -> tuple["Tensor", ...]:
        device = stream.common_device(expect_tensor(x).value for x in arguments)
        captured = graph.inputs[len(graph.inputs) - len(graph.constants) :]
        constants = [
            Tensor.from_storage(np.frombuffer(data, np.uint8), x.shape, x.dtype, device)
            for x, data in zip(captured, graph.constants, strict=True)
        ]

        def copy(op: OperationIr, operands: Sequence[Tensor | Scalar]) -> tuple[Tensor, ...]:
            return tuple(map(Tensor, stream.record_copy(op, _values(operands), device)))

        return replay(graph, [*arguments, *constants], copy)

    def numpy(self) -> Array:
        """A copy on the host. Narrow types give ml_dtypes arrays; E3M0 and blocks give FP32."""
        if isinstance(self.dtype, Quantized):
            return apply("dequantize", self).numpy()
        shape: Any = self.shape
        return from_storage(stream.read(self.value), self.dtype, shape)

    def item(self) -> Any:
        if self.size != 1:
            raise ShapeError(f"{self.type} is not one number. Index or reduce it first.")
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ArgumentError("A tensor is always copied to NumPy. Leave out `copy=False`.")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A tensor of no dimensions has no length. Use `item`.")
        if not isinstance(self.shape[0], int):
            raise TraceError(f"The length {self.shape[0]} is symbolic. Use `shape[0]`.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        if self._value is None or self.device is None:
            return f"Tensor({self.type}, {'donated' if self._value is None else 'traced'})"
        values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype}, device={self.device})"


def apply(name: str, *operands: Any, **attributes: Any) -> Tensor:
    """Record an operation of the IR's table that has one result."""
    (result,) = apply_many(name, *operands, **attributes)
    return result


def apply_many(
    name: str, *operands: Any, device: DeviceLike = None, **attributes: Any
) -> tuple[Tensor, ...]:
    """Record any operation of the table. `device` places one that has no tensor operand."""

    def record(
        name: str, operands: Sequence[Tensor | Scalar], attributes: Mapping[str, Any]
    ) -> tuple[Tensor, ...]:
        creates = all(isinstance(x, Scalar) for x in operands)
        home = get_device(device) if creates and not stream.tracing.get() else None
        return tuple(map(Tensor, stream.record(name, _values(operands), attributes, home)))

    return record_promoted(record, name, operands, attributes)


def evaluate(*tensors: Tensor) -> None:
    """Compute these tensors now, together."""
    stream.flush([expect_tensor(x).value for x in tensors])


def expect_tensor(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise DTypeError(f"Expected a Tensor, not a {type(x).__name__}. Convert it with `asarray`.")
    return x


def copy_buffer(buffer: Buffer, device: Device) -> Buffer:
    copy = device.device_memory.allocate(buffer.nbytes)
    copy.copy_from(buffer)
    return copy


def _values(operands: Sequence[Tensor | Scalar]) -> list[Value | Scalar]:
    return [x if isinstance(x, Scalar) else expect_tensor(x).value for x in operands]
