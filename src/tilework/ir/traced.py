"""What a builder's nodes and lazy tensors have in common: promotion, and Python's operators."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np

from tilework.dtypes import DType, ElementType, Quantized, promote
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir.dims import Dim, Expr, Shape, element_count
from tilework.ir.graph import Graph, check_type
from tilework.ir.indexing import resolve_index
from tilework.ir.table import Definition, definition
from tilework.ir.values import Number, Scalar, TensorType

T = TypeVar("T", bound="Traced")


class Traced:
    """A tensor whose operations are recorded."""

    __slots__ = ()
    # Makes NumPy leave `array + traced` to the reflected operator.
    __array_ufunc__ = None

    @property
    @abstractmethod
    def type(self) -> TensorType: ...

    @abstractmethod
    def apply(self, name: str, *operands: Any, **attributes: Any) -> Self:
        """Record any operation where this tensor's are recorded. It is not itself an operand."""

    @abstractmethod
    def call_graph(self, graph: Graph, arguments: Sequence[Self]) -> tuple[Self, ...]:
        """Record a whole graph. `graph(x)` asks its first argument to."""

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> ElementType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return element_count(self.shape)

    @property
    def T(self) -> Self:
        """All axes reversed."""
        return self.permute_dims(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        """The last two axes swapped."""
        return self.permute_dims([*range(self.ndim - 2), -1, -2])

    def astype(self, dtype: DType) -> Self:
        if not isinstance(dtype, DType):
            raise DTypeError(f"{dtype!r} is not a dtype. Use one such as `tw.float32`.")
        return self if dtype is self.dtype else self.apply("cast", self, dtype=dtype)

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Self:
        """Takes the sizes as one sequence or one by one. One of them may be -1."""
        sizes: Any = shape
        target = as_shape(sizes[0] if len(sizes) == 1 else sizes)
        return self if target == self.shape else self.apply("reshape", self, shape=target)

    def permute_dims(self, axes: Sequence[int]) -> Self:
        return self.apply("permute_dims", self, axes=tuple(map(operator.index, axes)))

    def __getitem__(self, index: Any) -> Self:
        starts, steps, sizes, shape = resolve_index(index, self.shape)
        if sizes == self.shape and all(step > 0 for step in steps):
            return self.reshape(shape)
        return self.apply("slice", self, starts=starts, steps=steps, shape=sizes).reshape(shape)

    def __neg__(self) -> Self:
        return self.apply("negative", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __invert__(self) -> Self:
        return self.apply("logical_not" if self.dtype is DType.BOOL else "bitwise_invert", self)

    def __pow__(self, other: Any) -> Self:
        # Scalars are bound at run time, so no later pass could find this far cheaper form.
        if type(other) is int and other == 2:
            return self.apply("multiply", self, self)
        return self.apply("pow", self, other)

    def __rpow__(self, other: Any) -> Self:
        return self.apply("pow", other, self)

    def __add__(self, other: Any) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self.apply("subtract", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self.apply("subtract", other, self)

    def __mul__(self, other: Any) -> Self:
        return self.apply("multiply", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self.apply("multiply", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self.apply("divide", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self.apply("divide", other, self)

    def __floordiv__(self, other: Any) -> Self:
        return self.apply("floor_divide", self, other)

    def __rfloordiv__(self, other: Any) -> Self:
        return self.apply("floor_divide", other, self)

    def __mod__(self, other: Any) -> Self:
        return self.apply("remainder", self, other)

    def __rmod__(self, other: Any) -> Self:
        return self.apply("remainder", other, self)

    def __matmul__(self, other: Any) -> Self:
        return self.apply("matmul", self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return self.apply("matmul", other, self)

    def __lshift__(self, other: Any) -> Self:
        return self.apply("bitwise_left_shift", self, other)

    def __rlshift__(self, other: Any) -> Self:
        return self.apply("bitwise_left_shift", other, self)

    def __rshift__(self, other: Any) -> Self:
        return self.apply("bitwise_right_shift", self, other)

    def __rrshift__(self, other: Any) -> Self:
        return self.apply("bitwise_right_shift", other, self)

    def __and__(self, other: Any) -> Self:
        return self._bitwise("and", other)

    def __or__(self, other: Any) -> Self:
        return self._bitwise("or", other)

    def __xor__(self, other: Any) -> Self:
        return self._bitwise("xor", other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lt__(self, other: Any) -> Self:
        return self.apply("less", self, other)

    def __le__(self, other: Any) -> Self:
        return self.apply("less_equal", self, other)

    def __gt__(self, other: Any) -> Self:
        return self.apply("greater", self, other)

    def __ge__(self, other: Any) -> Self:
        return self.apply("greater_equal", self, other)

    def __eq__(self, other: Any) -> Self:  # type: ignore[override]
        return self.apply("equal", self, other)

    def __ne__(self, other: Any) -> Self:  # type: ignore[override]
        return self.apply("not_equal", self, other)

    def __hash__(self) -> int:
        return id(self)

    def _bitwise(self, name: str, other: Any) -> Self:
        other_is_bool = type(other) is bool or getattr(other, "dtype", None) is DType.BOOL
        logical = self.dtype is DType.BOOL and other_is_bool
        return self.apply(f"{'logical' if logical else 'bitwise'}_{name}", self, other)


def as_shape(sizes: Dim | Sequence[Dim]) -> Shape:
    """A shape from one size or several, which may be NumPy's integers."""
    listed = sizes if isinstance(sizes, Sequence) else (sizes,)
    try:
        return tuple(size if isinstance(size, Expr) else operator.index(size) for size in listed)
    except TypeError:
        raise ShapeError(f"{sizes!r} is not a shape. Use integers and symbols.") from None


def tensor_type(shape: Dim | Sequence[Dim], dtype: ElementType) -> TensorType:
    """A checked type, from a user's arguments."""
    if not isinstance(dtype, DType | Quantized):
        raise DTypeError(f"{dtype!r} is not an element type. Use a member of `DType`.")
    return check_type(TensorType(as_shape(shape), dtype))


# Records one operation exactly as it is given, and returns its results.
Record = Callable[[str, Sequence[T | Scalar], Mapping[str, Any]], tuple[T, ...]]


def record_promoted(
    record: Record[T], name: str, given: Sequence[T | Scalar | Number], attributes: dict[str, Any]
) -> tuple[T, ...]:
    """Record an operation, with the casts and reshapes that its operands need first."""
    row = definition(name)
    operands = [x if isinstance(x, Traced | Scalar) else _as_scalar(x) for x in given]
    if dtype := _shared_dtype(row, operands[row.shared]):
        operands[row.shared] = [_convert(x, dtype) for x in operands[row.shared]]
    match name, operands:
        case "full", [Scalar() as value] if isinstance(attributes.get("dtype"), DType):
            operands = [_convert(value, attributes["dtype"])]
        case "matmul", [Traced() as a, Traced() as b] if 1 in (a.ndim, b.ndim):
            return (_vector_matmul(a, b),)
    return record(name, operands, attributes)


def _as_scalar(value: Any) -> Scalar:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in (bool, int, float):
        raise DTypeError(
            f"An operand cannot be a {type(value).__name__}. Use a Python number, or `asarray`."
        )
    return Scalar(value)


def _shared_dtype(row: Definition, operands: Sequence[Traced | Scalar]) -> DType | None:
    """Tensors decide. A scalar matters only if it is of a higher kind than all of them."""
    tensors: list[Any] = [x.dtype for x in operands if isinstance(x, Traced)]
    if not operands or any(isinstance(dtype, Quantized) for dtype in tensors):
        return None
    dtype: DType = reduce(promote, tensors, DType.BOOL)
    scalars = [x.dtype for x in operands if isinstance(x, Scalar)]
    if not dtype.is_float and (row.needs_floats or DType.FP32 in scalars):
        return DType.FP32
    return DType.INT64 if dtype is DType.BOOL and DType.INT64 in scalars else dtype


def _convert(x: T | Scalar, dtype: DType) -> T | Scalar:
    if not isinstance(x, Scalar):
        return x.astype(dtype)
    if dtype.is_float:
        return Scalar(float(x.value))
    if dtype.is_integer and not dtype.min <= x.value <= dtype.max:
        raise ArgumentError(f"{x} does not fit in {dtype}. Convert the tensor to a wider type.")
    return Scalar(int(x.value) if dtype.is_integer else bool(x.value))


def _vector_matmul(a: T, b: T) -> T:
    """A vector is a matrix of one row on the left and of one column on the right."""
    if b.ndim == 1:
        return (a @ b[:, None])[..., 0]
    return (a[None] @ b)[..., 0, :]
