"""What a builder's nodes and lazy tensors have in common: promotion, and Python's operators."""

import operator
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Self, TypeVar

import numpy as np

from tilework.dtypes import DType, ElementType, Quantized, from_numpy_dtype, promote
from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir.dims import Dim, Expr, Shape, element_count
from tilework.ir.graph import Graph, check_type
from tilework.ir.indexing import resolve_index
from tilework.ir.rules import is_float
from tilework.ir.table import Definition, definition
from tilework.ir.values import Number, Scalar, TensorType

T = TypeVar("T", bound="Traced")

# As in NumPy, arithmetic on booleans is logic where it can be, and otherwise works on 0 and 1.
_ON_BOOLEANS = {
    **dict.fromkeys(("add", "maximum", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("multiply", "minimum", "bitwise_and"), "logical_and"),
    "bitwise_xor": "logical_xor",
    "bitwise_invert": "logical_not",
}
_ORDERINGS = ("less", "less_equal", "greater", "greater_equal")
_COMPARISONS = (*_ORDERINGS, "equal", "not_equal")
_COUNTS_BOOLEANS = (
    *(*_ORDERINGS, "floor_divide", "remainder", "pow"),
    *("bitwise_left_shift", "bitwise_right_shift"),
)


class Traced:
    """A tensor whose operations are recorded."""

    __slots__ = ()
    # Makes NumPy leave `array + traced` to the reflected operator.
    __array_ufunc__: Any = None

    @property
    @abstractmethod
    def type(self) -> TensorType:
        """The shape and the element type."""

    @abstractmethod
    def apply(self, name: str, *operands: Any, **attributes: Any) -> Self:
        """Record any operation where this tensor's are recorded. It is not itself an operand."""

    @abstractmethod
    def call_graph(self, graph: Graph, arguments: Sequence[Self]) -> tuple[Self, ...]:
        """Record a whole graph. `graph(x)` asks its first argument to."""

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.type.shape

    @property
    def dtype(self) -> ElementType:
        """The element type."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        """The number of elements."""
        return element_count(self.shape)

    @property
    def T(self) -> Self:
        """All axes reversed."""
        return self.permute_dims(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        """The last two axes swapped."""
        return self.permute_dims([*range(self.ndim - 2), -1, -2])

    def copy(self) -> Self:
        """The same value, which a write to this tensor does not change. No data is copied."""
        return self

    def astype(self, dtype: DType) -> Self:
        """The elements, converted to `dtype`."""
        dtype = as_dtype(dtype)
        return self.copy() if dtype is self.dtype else self.apply("cast", self, dtype=dtype)

    def reshape(self, *shape: Dim | Sequence[Dim]) -> Self:
        """Takes the sizes as one sequence or one by one. One of them may be -1."""
        sizes: Any = shape
        target = as_shape(sizes[0] if len(sizes) == 1 else sizes)
        return self.copy() if target == self.shape else self.apply("reshape", self, shape=target)

    def permute_dims(self, axes: Sequence[int]) -> Self:
        """The same elements, with the axes in this order."""
        return self.apply("permute_dims", self, axes=tuple(map(operator.index, axes)))

    def __getitem__(self, index: Any) -> Self:
        starts, steps, sizes, shape = resolve_index(index, self.shape)
        if sizes == self.shape and all(step > 0 for step in steps):
            return self.reshape(shape)
        return self.apply("slice", self, starts=starts, steps=steps, shape=sizes).reshape(shape)

    def __pos__(self) -> Self:
        return self.copy()

    def __neg__(self) -> Self:
        return self.apply("negative", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __invert__(self) -> Self:
        return self.apply("bitwise_invert", self)

    def __pow__(self, other: Any, /) -> Self:
        # Scalars are bound at run time, so no later pass could find this far cheaper form.
        if type(other) is int and other == 2 and self.dtype is not DType.BOOL:
            return self.apply("multiply", self, self)
        return self.apply("pow", self, other)

    def __rpow__(self, other: Any, /) -> Self:
        return self.apply("pow", other, self)

    def __add__(self, other: Any, /) -> Self:
        return self.apply("add", self, other)

    def __radd__(self, other: Any, /) -> Self:
        return self.apply("add", other, self)

    def __sub__(self, other: Any, /) -> Self:
        return self.apply("subtract", self, other)

    def __rsub__(self, other: Any, /) -> Self:
        return self.apply("subtract", other, self)

    def __mul__(self, other: Any, /) -> Self:
        return self.apply("multiply", self, other)

    def __rmul__(self, other: Any, /) -> Self:
        return self.apply("multiply", other, self)

    def __truediv__(self, other: Any, /) -> Self:
        return self.apply("divide", self, other)

    def __rtruediv__(self, other: Any, /) -> Self:
        return self.apply("divide", other, self)

    def __floordiv__(self, other: Any, /) -> Self:
        return self.apply("floor_divide", self, other)

    def __rfloordiv__(self, other: Any, /) -> Self:
        return self.apply("floor_divide", other, self)

    def __mod__(self, other: Any, /) -> Self:
        return self.apply("remainder", self, other)

    def __rmod__(self, other: Any, /) -> Self:
        return self.apply("remainder", other, self)

    def __matmul__(self, other: Any, /) -> Self:
        return self.apply("matmul", self, other)

    def __rmatmul__(self, other: Any, /) -> Self:
        return self.apply("matmul", other, self)

    def __lshift__(self, other: Any, /) -> Self:
        return self.apply("bitwise_left_shift", self, other)

    def __rlshift__(self, other: Any, /) -> Self:
        return self.apply("bitwise_left_shift", other, self)

    def __rshift__(self, other: Any, /) -> Self:
        return self.apply("bitwise_right_shift", self, other)

    def __rrshift__(self, other: Any, /) -> Self:
        return self.apply("bitwise_right_shift", other, self)

    def __and__(self, other: Any, /) -> Self:
        return self.apply("bitwise_and", self, other)

    def __or__(self, other: Any, /) -> Self:
        return self.apply("bitwise_or", self, other)

    def __xor__(self, other: Any, /) -> Self:
        return self.apply("bitwise_xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __lt__(self, other: Any, /) -> Self:
        return self.apply("less", self, other)

    def __le__(self, other: Any, /) -> Self:
        return self.apply("less_equal", self, other)

    def __gt__(self, other: Any, /) -> Self:
        return self.apply("greater", self, other)

    def __ge__(self, other: Any, /) -> Self:
        return self.apply("greater_equal", self, other)

    def __eq__(self, other: Any, /) -> Self:  # type: ignore[override]
        return self._compare("equal", other)

    def __ne__(self, other: Any, /) -> Self:  # type: ignore[override]
        return self._compare("not_equal", other)

    def __hash__(self) -> int:
        return id(self)

    def _compare(self, name: str, other: Any) -> Self:
        # Python then answers by identity, so that `x == None` and `x in [None]` work.
        is_foreign = other is None or isinstance(other, str)
        return NotImplemented if is_foreign else self.apply(name, self, other)


def as_dtype(given: Any) -> DType:
    """A dtype from its name, from NumPy's or PyTorch's, or from one of Python's types of number."""
    if isinstance(given, DType):
        return given
    if given is bool or given is int or given is float:
        return Scalar(given()).dtype
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        return from_numpy_dtype(given)
    # Only full names: "i8" is INT64 to NumPy, and INT8 to safetensors.
    try:
        return DType.parse(str(given)) if str(given).startswith("torch.") else DType(given)
    except ValueError:
        raise DTypeError(f"{given!r} is not a dtype. Use one such as `tw.float32`.") from None


def as_shape(sizes: Dim | Sequence[Dim]) -> Shape:
    """A shape from one size or several, which may be NumPy's integers."""
    is_many = isinstance(sizes, (tuple, Sequence)) or getattr(sizes, "ndim", 0) > 0
    listed: Any = sizes if is_many else (sizes,)
    try:
        return tuple([size if type(size) is Expr else operator.index(size) for size in listed])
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
    operands = [x if isinstance(x, Traced) else as_scalar(x) for x in given]
    dtype = _shared_dtype(row, operands[row.shared])
    if dtype is DType.BOOL and name in _ON_BOOLEANS:
        name = _ON_BOOLEANS[name]
    elif dtype is DType.BOOL and name in _COUNTS_BOOLEANS:
        dtype = DType.INT8
    if dtype and row.elementwise and (wide := _beyond_range(name, operands[row.shared], dtype)):
        operands[row.shared] = wide
        (result,) = record_promoted(record, name, operands, attributes)
        return (result if name in _COMPARISONS else result.astype(dtype),)
    if dtype:
        operands[row.shared] = [_convert(x, dtype) for x in operands[row.shared]]
    match name, operands:
        case "full", [Scalar() as value] if isinstance(attributes.get("dtype"), DType):
            operands = [_convert(value, attributes["dtype"])]
        case "abs", [Traced() as x] if dtype is DType.BOOL:
            return (x.copy(),)
        case "matmul", [Traced() as a, Traced() as b] if a.dtype is b.dtype is DType.BOOL:
            counts = a.astype(DType.INT32) @ b.astype(DType.INT32)
            return (counts.astype(attributes.get("dtype") or DType.BOOL),)
        case "matmul", [Traced() as a, Traced() as b]:
            if 1 in (a.ndim, b.ndim):
                return (_vector_matmul(a, b, attributes),)
            # Factors of one kind keep their types, for which there may be an instruction.
            kinds = {(is_float(x.dtype), x.dtype is DType.BOOL) for x in (a, b)}
            if len(kinds) > 1 and (dtype := _shared_dtype(row, operands)):
                operands = [a.astype(dtype), b.astype(dtype)]
    return record(name, operands, attributes)


def as_scalar(value: Any) -> Scalar:
    """A Python or NumPy number, as an operand."""
    if isinstance(value, Scalar):
        return value
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in (bool, int, float):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise DTypeError(f"An operand cannot be a {kind}. Use a Python number, or `asarray`.")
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


def saturates(dtype: ElementType) -> bool:
    """Whether it is a float with no infinity, so that a large number becomes a smaller one."""
    return isinstance(dtype, DType) and dtype.is_float and not dtype.float_format.has_infinity


def _beyond_range(name: str, operands: list[T | Scalar], dtype: DType) -> list[T | Scalar] | None:
    """FP32 operands that give the true result, if `dtype` cannot hold a scalar that counts."""
    is_comparison = dtype.is_integer and name in _COMPARISONS
    if not (is_comparison or (saturates(dtype) and name != "nextafter")):
        return None
    scalars = [x.value for x in operands if isinstance(x, Scalar)]
    if len(scalars) == len(operands) or not any(x < dtype.min or x > dtype.max for x in scalars):
        return None
    # Every integer of the type lies on the same side of the scalar as 0 does.
    return [
        x if isinstance(x, Scalar) else (x != x if is_comparison else x).astype(DType.FP32)
        for x in operands
    ]


def _convert(x: T | Scalar, dtype: DType) -> T | Scalar:
    if not isinstance(x, Scalar):
        return x.astype(dtype)
    if dtype.is_float:
        return Scalar(float(x.value))
    if dtype.is_integer and not dtype.min <= x.value <= dtype.max:
        raise ArgumentError(f"{x} does not fit in {dtype}. Convert the tensor to a wider type.")
    return Scalar(int(x.value) if dtype.is_integer else bool(x.value))


def _vector_matmul(a: T, b: T, attributes: Mapping[str, Any]) -> T:
    """A vector is a matrix of one row on the left and of one column on the right."""
    if b.ndim == 1:
        return a.apply("matmul", a, b[:, None], **attributes)[..., 0]
    return a.apply("matmul", a[None], b, **attributes)[..., 0, :]
