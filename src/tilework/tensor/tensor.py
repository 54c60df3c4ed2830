"""The lazy tensor."""

import importlib
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilework.dtypes import Array, ElementType, Quantized, from_storage, storage_bytes
from tilework.errors import ArgumentError, DTypeError, ShapeError, TraceError, UnsupportedError
from tilework.ir import (
    Attributes,
    Dim,
    Graph,
    Number,
    Scalar,
    TensorType,
    Traced,
    as_scalar,
    plain_dtype,
    saturates,
    tensor_type,
)
from tilework.runtime import Buffer, Device, DeviceId, get_device
from tilework.tensor import temporaries, trees
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.recipes import Recipe, find_recipe, index_key, recipes, remember
from tilework.tensor.lazy.stream import Value
from tilework.tensor.methods import Methods, sibling
from tilework.tensor.printing import format_values

# A tensor's shape and dtype, without data.
TensorSpec: TypeAlias = TensorType
DeviceLike: TypeAlias = Device | DeviceId | str | None
API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


def apply(name: str, *operands: Any, device: DeviceLike = None, **attributes: Any) -> "Tensor":
    """Record an operation of the IR's table that has one result."""
    (result,) = _record(name, operands, attributes, device)
    return Tensor(result)


def apply_many(
    name: str, *operands: Any, device: DeviceLike = None, **attributes: Any
) -> "tuple[Tensor, ...]":
    """Record any operation of the table. `device` places one that has no tensor operand."""
    return tuple(map(Tensor, _record(name, operands, attributes, device)))


class Tensor(Methods):
    """An array on a device. Make one with `asarray`. Writing to one never changes another.

    An operation is checked and recorded at once, but runs only when a result is read, fused with
    the others that the result depends on.
    """

    __slots__ = ("__weakref__", "_token", "_type", "_value")

    def __init__(self, value: Value) -> None:
        self._type = value.type
        self._value: Value | None = value
        self._token = value.token

    @classmethod
    def from_buffer(
        cls,
        buffer: Buffer,
        shape: Sequence[Dim],
        dtype: ElementType,
        device: DeviceLike = None,
        *,
        owned: bool = False,
    ) -> "Tensor":
        """A tensor whose stored bytes are `buffer`, which nothing may write to afterwards.

        If it is `owned`, the caller gives the buffer up, and a write to the tensor may reuse it.
        """
        spec = tensor_type(shape, dtype)
        nbytes = storage_bytes(dtype, spec.shape)
        if not isinstance(nbytes, int) or buffer.nbytes < nbytes:
            raise ShapeError(f"{spec} takes {nbytes} bytes, but the buffer has {buffer.nbytes}.")
        return cls(stream.leaf(spec, get_device(device), buffer, owned))

    @classmethod
    def from_storage(
        cls, data: Array, shape: Sequence[Dim], dtype: ElementType, device: DeviceLike = None
    ) -> "Tensor":
        """A tensor whose stored bytes are a copy of `data`."""
        device = get_device(device)
        buffer = device.device_memory.allocate(data.nbytes, dtype)
        buffer.write(data)
        return cls.from_buffer(buffer, shape, dtype, device, owned=True)

    @property
    def value(self) -> Value:
        """The lazy stream's handle on its contents. A donated tensor has none, and raises."""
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
        """The bytes that its elements take, with any scales."""
        return storage_bytes(self.dtype, self.shape)

    @property
    def buffer(self) -> Buffer:
        """Its stored bytes, computed now if they were pending. Nothing writes to them again."""
        value = self.value
        buffer = stream.buffer_of(value)
        (value.base or value).owns_buffer = False
        return buffer

    def copy(self) -> "Tensor":
        return Tensor(self.value)

    def rebind(self, other: "Tensor") -> None:
        self.value.is_replaced = True
        self.restore(other.value)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> "Tensor":
        """A copy on `device`, made now unless the tensor is already there."""
        if stream is not None:
            raise ArgumentError("Each device has one stream. Leave out `stream`.")
        if self.device is None and device is not None:
            raise TraceError(
                "A traced function runs on the one device that its arguments are on. "
                "Move them before the call, or its results after it."
            )
        if self.device is None or self.device is (target := get_device(device)):
            return self.copy()
        self._expect_no_gradient("another device")
        return Tensor(_copy_value(self.value, target))

    def _expect_no_gradient(self, destination: str) -> None:
        if self.value.tape is not None and plain_dtype(self.dtype).is_float:
            raise UnsupportedError(
                f"A gradient cannot follow a tensor to {destination}. Convert it before the call, "
                "or take its values as a constant with `x.numpy()`."
            )

    def surrender(self) -> Buffer:
        """End this tensor, and return its bytes in a buffer that may be overwritten."""
        buffer, owned = stream.buffer_of(self.value), self.value.owns_buffer
        device, value = get_device(self.device), weakref.ref(self.value)
        kept = None if owned else self.value
        self._value = self._token = None
        # Another tensor, a pending operation or a compiled function may have yet to read it.
        if (kept := kept or value()) is None:
            return buffer
        self.restore(kept)
        copy = copy_buffer(buffer, device)
        self._value = self._token = None
        return copy

    def restore(self, value: Value) -> None:
        """Stand for `value`, even after `surrender`."""
        self._type, self._value, self._token = value.type, value, value.token

    apply: Callable[..., "Tensor"] = staticmethod(apply)

    def call_graph(self, graph: Graph, arguments: Sequence["Tensor"]) -> tuple["Tensor", ...]:
        outputs: tuple[Tensor, ...] = sibling("compiling.graphs").call_graph(graph, arguments)
        return outputs

    def __getitem__(self, index: Any, /) -> "Tensor":
        if (plain := index_key(index)) is None:
            selected: Tensor = sibling("namespace.indexing").get(self, index)
            return selected
        value, key = self._value or self.value, (self._type, plain)
        if (recipe := recipes.get(key)) is not None:
            for form, _ in recipe.parts:
                (value,) = stream.record(form, (value,), (), None)
            return Tensor(value)
        selected = Traced.__getitem__(self, index)
        if (recipe := _chain(value, selected.value)) is not None:
            remember(key, recipe)
        return selected

    def __setitem__(self, index: Any, value: Any, /) -> None:
        self.rebind(sibling("namespace.indexing").assign(self, index, value))
        if sys.getrefcount(self) <= temporaries.REFERENCES:
            temporaries.warn_unless_named(self)

    def numpy(self) -> Array:
        """A copy on the host. Narrow types give ml_dtypes arrays; E3M0 and blocks give FP32."""
        shape: Any = self.shape
        if isinstance(dtype := self.dtype, Quantized):
            return apply("dequantize", self).numpy()
        return from_storage(stream.read(self.value), dtype, shape)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"{self.type} is not one number. Index or reduce it first.")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return self.numpy().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self._expect_no_gradient("NumPy")
        array: Array = sibling("exchange").to_numpy(self, dtype, copy)
        return array

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        return sibling("exchange").call_ufunc(ufunc, method, inputs, options)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(f"There is no version {api_version!r}. Use one of {API_VERSIONS}.")
        return importlib.import_module("tilework")

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: bool | None = True,
    ) -> Any:
        self._expect_no_gradient("another library")
        return sibling("exchange").to_dlpack(
            self, stream=stream, max_version=max_version, dl_device=dl_device, copy=copy
        )

    def __dlpack_device__(self, /) -> Any:
        return sibling("exchange").dlpack_device(self)

    def __reduce__(self) -> Any:
        return sibling("exchange").reduce(self)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.copy()

    def __bool__(self, /) -> bool:
        return bool(self.item())

    def __int__(self, /) -> int:
        return int(self.item())

    def __float__(self, /) -> float:
        return float(self.item())

    def __complex__(self, /) -> complex:
        return complex(self.item())

    def __index__(self, /) -> int:
        if isinstance(number := self.item(), float):
            raise DTypeError(f"{self.type} is not an integer. Convert it with `int`.")
        return int(number)

    def __round__(self, ndigits: int | None = None, /) -> Any:
        return round(self.item(), ndigits)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("A tensor of no dimensions has no length. Use `item`.")
        if not isinstance(self.shape[0], int):
            raise TraceError(f"The length {self.shape[0]} is symbolic. Use `shape[0]`.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)

    def __repr__(self) -> str:
        if self._value is None or self.device is None:
            return f"Tensor({self.type}, {'donated' if self._value is None else 'traced'})"
        return f"Tensor({format_values(self, 'Tensor(')}, dtype={self.dtype}, device={self.device})"


def _record(
    name: str, operands: Sequence[Any], attributes: dict[str, Any], device: DeviceLike
) -> list[Value]:
    key: list[object] = [name, *attributes.items()] if attributes else [name]
    inputs: list[Value] = []
    numbers: list[Number] = []
    for x in operands:
        if isinstance(x, Tensor):
            inputs.append(x._value or x.value)
            key.append(x._type)
        elif type(x) is int:
            numbers.append(x)
            # This is what decides whether it fits in an integer type.
            key.append(x.bit_length() if x >= 0 else ~(~x).bit_length())
        elif type(x) is float or type(x) is bool:
            numbers.append(x)
            # Only `full` may turn a float into an integer, which must then fit.
            key.append(type(x) if name != "full" or _keeps_floats(attributes) else (type(x), x))
        else:
            return _record(name, _plain_operands(operands), attributes, device)
    try:
        recipe = recipes.get(tuple(key))
    except TypeError:
        return _record(name, operands, dict(Attributes(attributes)), device)
    if recipe is None:
        types = [x.type if isinstance(x, Tensor) else x for x in operands]
        recipe = find_recipe(name, types, attributes)
        # The key does not tell whether such a type can hold the numbers.
        if not (numbers and any(saturates(x.type.dtype) for x in inputs)):
            remember(tuple(key), recipe)

    scalars = tuple(map(Scalar, map(operator.call, recipe.kinds, numbers))) if numbers else ()
    home = None if inputs or stream.tracing.get() else get_device(device)
    return recipe.record(tuple(inputs), scalars, home)


def _chain(first: Value, last: Value) -> Recipe | None:
    """The views that lead from one value to the other, unless one has been computed already."""
    forms = []
    while last is not first:
        if (step := last.step) is None:
            return None
        forms.append(step.form)
        last = step.inputs[0]
    return Recipe(tuple([(form, (place,)) for place, form in enumerate(forms[::-1])]))


def _keeps_floats(attributes: dict[str, Any]) -> bool:
    return bool(getattr(attributes.get("dtype"), "is_float", False))


def _plain_operands(operands: Sequence[Any]) -> list[Any]:
    """Tensors and Python numbers. An array goes to the device of the tensor beside it."""
    device = next((x.device for x in operands if isinstance(x, Tensor)), None)

    def plain(x: Any) -> Any:
        if isinstance(x, np.ndarray):
            return sibling().asarray(x, device=device)
        return x if isinstance(x, Tensor) else as_scalar(x).value

    return [plain(x) for x in operands]


def evaluate(*tensors: Any) -> None:
    """Compute these tensors now, together. They may come in nested containers."""
    found: list[Tensor] = []
    for x in tensors:
        if isinstance(x, Tensor):
            found.append(x)
        else:
            leaves, structure = trees.flatten(x, Tensor)
            found += leaves if isinstance(structure, trees.Branch) else [expect_tensor(x)]
    stream.flush([x.value for x in found])


def expect_tensor(x: object) -> Tensor:
    if not isinstance(x, Tensor):
        raise DTypeError(f"Expected a Tensor, not a {type(x).__name__}. Convert it with `asarray`.")
    return x


def copy_buffer(buffer: Buffer, device: Device) -> Buffer:
    copy = device.device_memory.allocate(buffer.nbytes)
    copy.copy_from(buffer)
    return copy


def _copy_value(value: Value, device: Device) -> Value:
    return stream.leaf(value.type, device, copy_buffer(stream.buffer_of(value), device), owned=True)
