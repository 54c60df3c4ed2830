"""Shape and type rules of the general operations.

A rule takes its operands' types by position and its attributes by keyword, with axes already
counted from the front, and returns the type of each result.
"""

from collections.abc import Sequence

from tilework.dtypes import DType, ElementType, Quantized, promote
from tilework.errors import ArgumentError, AxisError, DTypeError, ShapeError, SizeMismatchError
from tilework.ir.conditions import falls_short
from tilework.ir.dims import Dim, Shape, element_count, exact_div
from tilework.ir.values import TensorType

Axes = tuple[int, ...]


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to which all of these broadcast."""
    result = max(shapes, key=len)
    for shape in shapes:
        if shape == result or not shape:
            continue
        padded = (1,) * (len(result) - len(shape)) + shape
        for a, b in zip(result, padded, strict=True):
            if a != b and 1 not in (a, b):
                message = f"sizes {a} and {b} do not broadcast. Make them equal, or one 1."
                raise mismatch(message, (a,), (b,))
        result = tuple(b if a == 1 else a for a, b in zip(result, padded, strict=True))
    return result


def mismatch(message: str, first: Shape, second: Shape) -> SizeMismatchError:
    """An error that tells the first two sizes that differ, counting from the last axis."""
    error, pairs = SizeMismatchError(message), zip(first[::-1], second[::-1], strict=False)
    error.sizes = next(((a, b) for a, b in pairs if a != b), ())
    return error


def normalize_axis(axis: int, rank: int) -> int:
    """The axis counted from the start. A negative one counts from the end."""
    if not -rank <= axis < rank:
        raise AxisError(f"axis {axis} does not exist. Use one in [{-rank}, {rank}).")
    return axis % rank


def replace_axis(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def is_float(dtype: ElementType) -> bool:
    """Quantized types count: they stand for floats."""
    return isinstance(dtype, Quantized) or dtype.is_float


def plain_dtype(dtype: ElementType) -> DType:
    """The type that reading an element gives."""
    return DType.FP32 if isinstance(dtype, Quantized) else dtype


def expect_shape(name: str, x: TensorType, shape: Shape) -> None:
    if x.shape != shape:
        raise mismatch(
            f"{name} must have shape {list(shape)}, not {list(x.shape)}.", x.shape, shape
        )


def expect_rank(name: str, x: TensorType, rank: int, *, or_more: bool = False) -> None:
    if len(x.shape) < rank or (len(x.shape) > rank and not or_more):
        wanted = f"at least {rank}" if or_more else rank
        raise ShapeError(f"{name} must have {wanted} dimensions, not {len(x.shape)}. Reshape it.")


def expect_dtype(name: str, x: TensorType, dtype: ElementType) -> None:
    if x.dtype != dtype:
        raise DTypeError(f"{name} must be {dtype}, not {x.dtype}. Convert it with `astype`.")


def expect_integers(name: str, x: TensorType) -> None:
    if not plain_dtype(x.dtype).is_integer:
        raise DTypeError(f"{name} must be integers, not {x.dtype}. Convert it with `astype`.")


def expect_floats(name: str, x: TensorType) -> None:
    if not is_float(x.dtype):
        raise DTypeError(f"{name} must be floats, not {x.dtype}. Convert it with `astype`.")


def expect_broadcast(name: str, x: TensorType, shape: Shape) -> None:
    if (both := broadcast_shapes(x.shape, shape)) != shape:
        message = f"{name} must broadcast to {list(shape)}, but is {list(x.shape)}."
        raise mismatch(message, both, shape)


def expect_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} cannot be {value!r}. Use one of {', '.join(choices)}.")


# Elementwise


def unary(x: TensorType) -> TensorType:
    return x


def binary(a: TensorType, b: TensorType) -> TensorType:
    return TensorType(broadcast_shapes(a.shape, b.shape), a.dtype)


def predicate(x: TensorType) -> TensorType:
    return TensorType(x.shape, DType.BOOL)


def comparison(a: TensorType, b: TensorType) -> TensorType:
    return TensorType(broadcast_shapes(a.shape, b.shape), DType.BOOL)


def clip(x: TensorType, low: TensorType, high: TensorType) -> TensorType:
    return TensorType(broadcast_shapes(x.shape, low.shape, high.shape), x.dtype)


def where(condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
    expect_dtype("the condition", condition, DType.BOOL)
    return TensorType(broadcast_shapes(condition.shape, a.shape, b.shape), a.dtype)


def gelu(x: TensorType, *, approximate: str = "none") -> TensorType:
    expect_choice("approximate", approximate, ("none", "tanh"))
    return x


def cast(x: TensorType, *, dtype: DType) -> TensorType:
    return create(shape=x.shape, dtype=dtype)


def bitcast(x: TensorType, *, dtype: DType) -> TensorType:
    result = create(shape=x.shape, dtype=dtype)
    if plain_dtype(x.dtype).bits != dtype.bits or DType.BOOL in (x.dtype, dtype):
        raise DTypeError(f"its bits cannot be read as {dtype}. Use a number type of equal width.")
    return result


def quantize(x: TensorType, *, dtype: Quantized) -> TensorType:
    if not isinstance(dtype, Quantized):
        raise DTypeError(f"{dtype} is not a block format. Use `astype` for a plain type.")
    if dtype.format.encode is None:
        raise DTypeError(f"the format {dtype.format.name} can only be read. Choose another.")
    return check_blocks(TensorType(x.shape, dtype))


def dequantize(x: TensorType) -> TensorType:
    if not isinstance(x.dtype, Quantized):
        raise DTypeError("the operand is not quantized. Use `astype` for a plain type.")
    return TensorType(x.shape, DType.FP32)


def check_blocks(x: TensorType) -> TensorType:
    if isinstance(x.dtype, Quantized) and x.dtype.format.granularity != "tensor":
        size, group = x.shape[normalize_axis(x.dtype.axis, len(x.shape))], x.dtype.format.group
        if exact_div(size, group) is None:
            raise ShapeError(
                f"{x.dtype} needs a multiple of {group} elements, not {size}. "
                "Pad that axis, or quantize with a scale for each channel."
            )
    return x


# Creation


def create(*, shape: Shape, dtype: DType) -> TensorType:
    if not isinstance(dtype, DType):
        raise DTypeError(f"{dtype} is not a plain dtype. Use a member of `DType`, or `quantize`.")
    return TensorType(shape, dtype)


def full(value: TensorType, *, shape: Shape, dtype: DType) -> TensorType:
    expect_shape("the value", value, ())
    return create(shape=shape, dtype=dtype)


def arange(*, shape: Shape, dtype: DType) -> TensorType:
    """0, 1, 2 and so on."""
    result = create(shape=shape, dtype=dtype)
    expect_rank("the result", result, 1)
    return result


def random(
    seed: TensorType, draw: TensorType, *, shape: Shape, dtype: DType, distribution: str = "uniform"
) -> TensorType:
    """Each `draw` of a seed is independent of the others."""
    expect_choice("distribution", distribution, ("uniform", "normal"))
    return random_integers(seed, draw, draw, draw, shape=shape, dtype=dtype)


def random_integers(
    seed: TensorType,
    draw: TensorType,
    least: TensorType,
    greatest: TensorType,
    *,
    shape: Shape,
    dtype: DType,
) -> TensorType:
    """Both bounds are included. They are taken modulo 2**64, so every range is valid."""
    for name, x in ("seed", seed), ("draw", draw), ("bounds", least), ("bounds", greatest):
        expect_integers(f"the {name}", x)
        expect_shape(f"the {name}", x, ())
    return create(shape=shape, dtype=dtype)


# Views and indexing


def reshape(x: TensorType, *, shape: Shape) -> TensorType:
    count = element_count(x.shape)
    if shape.count(-1) == 1:
        axis = shape.index(-1)
        inferred = exact_div(count, element_count(replace_axis(shape, axis)))
        shape = shape if inferred is None else replace_axis(shape, axis, inferred)
    if -1 in shape or element_count(shape) != count:
        raise ShapeError(f"{count} elements do not fill {list(shape)}. Choose sizes that they do.")
    return TensorType(shape, x.dtype)


def permute_dims(x: TensorType, *, axes: Axes) -> TensorType:
    if len(axes) != len(x.shape):
        raise ShapeError(f"{list(axes)} is not a permutation. List every axis once.")
    return TensorType(tuple(x.shape[axis] for axis in axes), plain_dtype(x.dtype))


def swap_dims(x: TensorType, *, axes: Axes) -> TensorType:
    if len(axes) != 2:
        raise ShapeError(f"cannot swap axes {list(axes)}. List exactly two.")
    swapped = dict(zip(axes, reversed(axes), strict=True))
    return permute_dims(x, axes=tuple(swapped.get(axis, axis) for axis in range(len(x.shape))))


def barrier(x: TensorType, signal: TensorType) -> TensorType:
    """`x`, as a new tensor that the compiler does not read before `signal` is made."""
    return x


def flip(x: TensorType, *, axes: Axes) -> TensorType:
    return x


def broadcast_to(x: TensorType, *, shape: Shape) -> TensorType:
    expect_broadcast("the operand", x, shape)
    return TensorType(shape, x.dtype)


def tile(x: TensorType, *, repetitions: Shape) -> TensorType:
    expect_rank("the operand", x, len(repetitions))
    return TensorType(tuple(a * b for a, b in zip(x.shape, repetitions, strict=True)), x.dtype)


def unfold(x: TensorType, *, axis: int, size: int, step: int) -> TensorType:
    """Sliding windows along `axis`, each laid out along a new last axis."""
    return TensorType(
        (*replace_axis(x.shape, axis, window_count(x.shape[axis], size, step)), size), x.dtype
    )


def window_count(length: Dim, size: Dim, step: int) -> Dim:
    if step < 1 or falls_short(length, size):
        raise ShapeError(
            f"windows of {size} at a step of {step} do not fit in {length}. "
            "Use a positive step and a smaller window, or pad."
        )
    return (length - size) // step + 1


def slice_(x: TensorType, *, starts: Shape, steps: Axes, shape: Shape) -> TensorType:
    """`result[i] = x[start + i * step]` along each axis."""
    if not len(starts) == len(steps) == len(shape) == len(x.shape):
        raise ShapeError(f"a slice needs a start, a step and a size for all {len(x.shape)} axes.")
    if any(falls_short(margin, 0) for margin in _slice_margins(x.shape, starts, steps, shape)):
        raise ShapeError(f"{list(shape)} elements from {list(starts)} lie outside. Take fewer.")
    return TensorType(shape, x.dtype)


def _slice_margins(whole: Shape, starts: Shape, steps: Axes, shape: Shape) -> list[Dim]:
    """Sizes of which none is negative if the slice lies inside its tensor."""
    margins = list(shape)
    for length, start, step, size in zip(whole, starts, steps, shape, strict=True):
        last = start + (size - 1) * step
        low, high = (start, last) if step > 0 else (last, start)
        if size != 0:
            margins += [low, length - 1 - high]
    return margins


def slice_assign(x: TensorType, values: TensorType, *, starts: Shape, steps: Axes) -> TensorType:
    slice_(x, starts=starts, steps=steps, shape=values.shape)
    return x


def concat(first: TensorType, *others: TensorType, axis: int = 0) -> TensorType:
    total = first.shape[axis]
    for other in others:
        expect_rank("every operand", other, len(first.shape))
        expect_shape("an operand", other, replace_axis(first.shape, axis, other.shape[axis]))
        total += other.shape[axis]
    return TensorType(replace_axis(first.shape, axis, total), first.dtype)


def pad(x: TensorType, value: TensorType, *, before: Shape, after: Shape) -> TensorType:
    expect_shape("the value", value, ())
    if not len(before) == len(after) == len(x.shape):
        raise ShapeError(f"padding needs two widths for each of the {len(x.shape)} axes.")
    if any(falls_short(width, 0) for width in (*before, *after)):
        raise ShapeError("no width may be negative. Slice the tensor to crop it.")
    return TensorType(
        tuple(a + size + b for a, size, b in zip(before, x.shape, after, strict=True)), x.dtype
    )


def take(x: TensorType, indices: TensorType, *, axis: int) -> TensorType:
    expect_integers("the indices", indices)
    return TensorType(replace_axis(x.shape, axis, *indices.shape), x.dtype)


def put(
    x: TensorType,
    indices: TensorType,
    values: TensorType,
    *,
    axis: int,
    accumulate: bool | str = False,
) -> TensorType:
    """To `accumulate` is to add, unless it names "multiply", "maximum" or "minimum"."""
    _expect_accumulation(accumulate)
    expect_broadcast("the values", values, take(x, indices, axis=axis).shape)
    return x


def take_along_axis(x: TensorType, indices: TensorType, *, axis: int = -1) -> TensorType:
    expect_integers("the indices", indices)
    expect_rank("the indices", indices, len(x.shape))
    return TensorType(broadcast_shapes(replace_axis(x.shape, axis, 1), indices.shape), x.dtype)


def put_along_axis(
    x: TensorType,
    indices: TensorType,
    values: TensorType,
    *,
    axis: int,
    accumulate: bool | str = False,
) -> TensorType:
    _expect_accumulation(accumulate)
    expect_broadcast("the values", values, take_along_axis(x, indices, axis=axis).shape)
    return x


def _expect_accumulation(accumulate: bool | str) -> None:
    if isinstance(accumulate, str):
        expect_choice("accumulate", accumulate, ("multiply", "maximum", "minimum"))


# Reductions, scans and sorting


def reduction(x: TensorType, *, axes: Axes, keepdims: bool = False) -> TensorType:
    if keepdims:
        return TensorType(tuple(1 if i in axes else n for i, n in enumerate(x.shape)), x.dtype)
    return TensorType(tuple(n for i, n in enumerate(x.shape) if i not in axes), x.dtype)


def truth_reduction(x: TensorType, *, axes: Axes, keepdims: bool = False) -> TensorType:
    return predicate(reduction(x, axes=axes, keepdims=keepdims))


def extremum(x: TensorType, *, axes: Axes, keepdims: bool = False) -> TensorType:
    if any(falls_short(x.shape[axis], 1) for axis in axes):
        raise ShapeError("an empty axis has no extreme element. Check for that first.")
    return reduction(x, axes=axes, keepdims=keepdims)


def extremum_index(x: TensorType, *, axis: int, keepdims: bool = False) -> TensorType:
    return TensorType(extremum(x, axes=(axis,), keepdims=keepdims).shape, DType.INT64)


def extremum_with_index(x: TensorType, *, axis: int, keepdims: bool = False) -> list[TensorType]:
    return with_indices(extremum(x, axes=(axis,), keepdims=keepdims))


def with_indices(values: TensorType) -> list[TensorType]:
    return [values, TensorType(values.shape, DType.INT64)]


def along_axis(x: TensorType, *, axis: int = -1) -> TensorType:
    return x


def sort(x: TensorType, *, axis: int = -1, descending: bool = False) -> TensorType:
    return x


def argsort(x: TensorType, *, axis: int = -1, descending: bool = False) -> TensorType:
    return TensorType(x.shape, DType.INT64)


def top_k(x: TensorType, *, k: int, axis: int = -1, largest: bool = True) -> list[TensorType]:
    if falls_short(x.shape[axis], k):
        raise ShapeError(f"cannot take {k} of {x.shape[axis]} elements. Lower `k`.")
    return with_indices(TensorType(replace_axis(x.shape, axis, k), x.dtype))


def searchsorted(ordered: TensorType, values: TensorType, *, side: str = "left") -> TensorType:
    expect_rank("the sorted tensor", ordered, 1)
    expect_choice("side", side, ("left", "right"))
    return TensorType(values.shape, DType.INT64)


def flat_nonzero(mask: TensorType, *, shape: Shape) -> TensorType:
    """The row-major numbers of the true elements. The caller has counted them, for `shape`."""
    return arange(shape=shape, dtype=DType.INT64)


# Products


def matmul(a: TensorType, b: TensorType, *, dtype: DType | None = None) -> TensorType:
    """The factors keep their own types. `dtype` is the result's, by default their common one."""
    expect_rank("the left operand", a, 2, or_more=True)
    expect_rank("the right operand", b, 2, or_more=True)
    if a.shape[-1] != b.shape[-2]:
        message = f"the inner sizes {a.shape[-1]} and {b.shape[-2]} must be equal."
        raise mismatch(message, a.shape[-1:], b.shape[-2:-1])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    plain = [x.dtype for x in (a, b) if isinstance(x.dtype, DType)] or [DType.FP32]
    common = promote(plain[0], plain[-1])
    if dtype is None:
        dtype = common
    elif not isinstance(dtype, DType) or dtype is DType.BOOL:
        raise DTypeError(f"a product cannot be {dtype!r}. Give an integer or a float `DType`.")
    elif (is_float(a.dtype) or is_float(b.dtype)) and not dtype.is_float:
        raise DTypeError(f"a product of floats cannot be {dtype}. Convert it with `astype`.")
    return TensorType((*batch, a.shape[-2], b.shape[-1]), dtype)


def cross(a: TensorType, b: TensorType, *, axis: int = -1) -> TensorType:
    expect_rank("the right operand", b, len(a.shape))
    if a.shape[axis] != 3 or b.shape[axis] != 3:
        raise ShapeError(f"both operands must have 3 elements along axis {axis}.")
    return binary(a, b)
