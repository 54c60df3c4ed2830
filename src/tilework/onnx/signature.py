"""What a model takes and gives, and the checks of a run's inputs against that."""

from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

from tilework.dtypes import Array, DType, to_numpy_dtype
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir import Dim, TensorType, symbol
from tilework.onnx.sizes import name_symbol
from tilework.onnx.types import element_type, type_name


class NodeArg(msgspec.Struct, frozen=True):
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    code: int
    # Each is a number, a name, or None if it has neither. Even the rank may be unknown.
    sizes: list[int | str | None] | None

    @property
    def type(self) -> str:
        """The type as ONNX Runtime spells it, such as `tensor(float)`."""
        return type_name(self.code)

    @property
    def shape(self) -> list[int | str | None]:
        """Each axis's size, or its name if it is dynamic, or None if it has neither."""
        return list(self.sizes or ())

    @property
    def dtype(self) -> DType:
        """The element type."""
        return element_type(self.code)

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"

    def describe(self) -> str:
        """Its name, type and shape, for a message."""
        shape = "any shape" if self.sizes is None else f"shape {self.sizes}"
        return f"{self.name!r}, a {self.type} of {shape}"

    def check(self, given: Any) -> Array:
        """Python's numbers and lists take the input's type. An array must have it already."""
        wanted = to_numpy_dtype(self.dtype)
        try:
            array = np.asarray(given)
            if isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic):
                fits = array.size == 0 or _KINDS.index(array.dtype.kind) <= _rank_of(self.dtype)
                array = np.asarray(given, wanted) if fits else array
        except (ValueError, TypeError, OverflowError, RuntimeError):
            raise DTypeError(
                f"Expected {self.describe()}, but got a {type(given).__name__} that is not one. "
                "Give a NumPy array."
            ) from None
        if array.dtype.newbyteorder("=") != wanted:
            raise DTypeError(
                f"Expected {self.describe()}, but got {array.dtype}. "
                f"Convert it with `astype({wanted.name!r})`."
            )
        if self.sizes is not None and (
            len(self.sizes) != array.ndim
            or any(type(a) is int and a != b for a, b in zip(self.sizes, array.shape, strict=True))
        ):
            raise ShapeError(f"Expected {self.describe()}, but got shape {list(array.shape)}.")
        return array.astype(wanted, copy=False)


_KINDS = "biuf"


def _rank_of(dtype: DType) -> int:
    return _KINDS.index("f" if dtype.is_float else "u" if dtype.is_integer else "b")


class ModelMetadata(msgspec.Struct, frozen=True):
    """What a model says about itself, under ONNX Runtime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Signature(msgspec.Struct, frozen=True):
    inputs: tuple[NodeArg, ...]
    # The inputs that have an initializer, and so need not be given.
    overridable: tuple[NodeArg, ...]
    outputs: tuple[NodeArg, ...]
    metadata: ModelMetadata
    # The files of its external data.
    locations: tuple[str, ...]

    def check(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(feed, Mapping):
            raise ArgumentError(f"The inputs must be a dict by name. {self._expectation()}")
        known = {x.name: x for x in (*self.inputs, *self.overridable)}
        if unknown := [name for name in feed if name not in known]:
            raise ArgumentError(f"The model has no input {unknown[0]!r}. {self._expectation()}")
        if missing := [x.describe() for x in self.inputs if x.name not in feed]:
            raise ArgumentError(f"An input is missing. Give {'; and '.join(missing)}.")
        return {name: known[name].check(given) for name, given in feed.items()}

    def symbolize(
        self, shapes: Mapping[str, tuple[int, ...]]
    ) -> tuple[dict[str, TensorType], dict[str, int]]:
        """The inputs' types, with a symbol for each size that may vary, and the symbols' values."""
        types, sizes = {}, dict[str, int]()
        for x in (*self.inputs, *self.overridable):
            if x.name not in shapes:
                continue
            dims: list[Dim] = []
            for axis, size in enumerate(shapes[x.name]):
                declared = None if x.sizes is None else x.sizes[axis]
                if isinstance(declared, int):
                    dims.append(size)
                    continue
                # ONNX Runtime does not hold a model to its word that two sizes are one.
                name = name_symbol(declared or "")
                if declared is None or sizes.get(name, size) != size:
                    name = name_symbol(f"{x.name}_axis_{axis}", x.name)
                sizes[name] = size
                dims.append(symbol(name))
            types[x.name] = TensorType(tuple(dims), x.dtype)
        return types, sizes

    def _expectation(self) -> str:
        return f"It takes {'; '.join(x.describe() for x in self.inputs) or 'no input'}."
