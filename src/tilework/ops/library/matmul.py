"""Matrix products, for float and quantized weights alike."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilework import tile
from tilework.dtypes import INT8_BLOCKS, INT8_SHIFTED, DType, Quantized
from tilework.ir import Dim, Node, OperationIr, TensorType, exact_div, is_nonnegative, plain_dtype
from tilework.lower import activation_formats
from tilework.lower.instructions import byte_types
from tilework.ops.fused import FusedOpMeta
from tilework.ops.implementation import Decomposition, Element, Kernel, PerOperation, Reads
from tilework.ops.library.elementwise import gelu
from tilework.ops.pattern import Pattern
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Position, Ref, Tile, TileTarget, silu, widen
from tilework.tile.dot_tiling import FEW_ROWS, grain
from tilework.tile.language import axis_of
from tilework.tile.refs import ComputedRef

# Matrices of up to this many rows that meet the same matrix are multiplied as one.
_SHORT_MATRIX = 256
# A product of two vectors this long is worth sharing among threads.
_LONG_VECTOR = 1 << 17
_NARROWABLE = DType.FP32, DType.FP16, DType.BF16
# A shallower product gains nothing from narrow factors, and may be one of positions and angles.
_LEAST_ROUNDED_DEPTH = 8


def product(x: Ref, weight: Ref, m: Tile, n: Tile, narrow: bool = False) -> Tile:
    """The tile [m, n] of x[M, K] @ weight[N, K].T

    With `narrow`, quantized weights and `x` are rounded to BF16, as a matrix unit needs.
    """
    if weight.shape[0] == 1:
        return _inner_products(x, weight, m)
    if weight.is_packed:
        k = tile.axis(x.shape[1])
        return tile.dot(x[m, k], weight[n, k], k)
    total = tile.var((m, n), tile.astype(0, tile.accumulator(x.dtype, weight.dtype)))
    for k in tile.loop(x.shape[1]):
        a, b = x[m, k], weight[n, k]
        if narrow and isinstance(weight.dtype, Quantized):
            a, b = tile.astype(a, DType.BF16), tile.astype(b, DType.BF16)
        total += tile.dot(a, b, k)
    return total.value


@tile.kernel
def linear(out: Ref, x: Ref, weight: Ref, *, narrow: bool = False) -> None:
    out, x = out.rows(), x.rows()
    for m, n in tile.grid(*out.shape):
        out[m, n] = product(x, weight, m, n, narrow)


@tile.kernel
def gated_linear(
    out: Ref, x: Ref, gate: Ref, up: Ref, *, approximate: str | None = None, narrow: bool = False
) -> None:
    """f(linear(x, gate)) * linear(x, up), each step rounded as it would be alone.

    `f` is SiLU, or GELU if the pattern held one, which brings `approximate`.
    """
    activation = silu if approximate is None else partial(gelu, approximate=approximate)
    rounded = partial(tile.astype, dtype=plain_dtype(out.dtype))
    out, x = out.rows(), x.rows()
    for m, n in tile.grid(*out.shape):
        opening = rounded(activation(widen(rounded(product(x, gate, m, n, narrow)))))
        out[m, n] = opening * rounded(product(x, up, m, n, narrow))


@tile.kernel
def matmul(out: Ref, a: Ref, b: Ref, *, target: TileTarget | None = None) -> None:
    """`target` is given if each tile is one thread's, which runs dot instructions on it."""
    if len(b.shape) == 2 and is_nonnegative(_SHORT_MATRIX - a.shape[-2]):
        out, a = out.rows(), a.rows()
    if out.shape[-1] == 1:
        _times_vector(out, a, b)
        return
    for *batch, m, n in tile.grid(*out.shape, scalars=len(out.shape) - 2):
        x, weight = _factors(out, a, b, batch)
        if target and (types := byte_types(target, x.dtype, weight.dtype)):
            total = _byte_product(x, weight, m, n, types)
        elif target and _is_shallow(x, target):
            k = tile.axis(x.shape[1])
            total = tile.dot(x[m, k], weight[n, k], k)
        else:
            total = product(x, weight, m, n)
        out[(*batch, m, n)] = total


def _times_vector(out: Ref, a: Ref, b: Ref) -> None:
    """A matrix that lies by columns is the right factor of a product of one row."""
    for *batch, n, m in tile.grid(*out.shape[:-2], 1, out.shape[-2], scalars=len(out.shape) - 2):
        x, vector = _factors(out, a, b, batch)
        is_by_columns = x.shape[0] != 1 and grain(x[m, 0].node) is axis_of(m)
        total = product(vector, x, n, m) if is_by_columns else _inner_products(x, vector, m)
        out[(*batch, m, n)] = total


def _factors(out: Ref, a: Ref, b: Ref, batch: Sequence[Tile]) -> tuple[Ref, Ref]:
    """x[M, K] and weight[N, K]"""
    return _widened(a.matrix(batch), out), _widened(b.matrix(batch).permute((1, 0)), out)


def _is_shallow(x: Ref, target: TileTarget) -> bool:
    """Whether one dot should take the whole depth, which saves clearing and reading its sums."""
    (rows, depth), tiles = x.shape, target.blocking.product
    most = tiles.depth_bytes // plain_dtype(x.dtype).alignment if tiles else 0
    return is_nonnegative(most - depth) and not is_nonnegative(FEW_ROWS - rows)


def _widened(x: Ref, out: Ref) -> Ref:
    """`x`, in a type whose products are summed no less exactly than `out` can hold them."""
    own, wanted = plain_dtype(x.dtype), plain_dtype(out.dtype)
    if wanted.is_float == own.is_float and wanted.bits <= tile.accumulator(own, own).bits:
        return x
    return ComputedRef(x.shape, wanted.compute, lambda at: tile.astype(x[at], wanted.compute))


def _inner_products(x: Ref, weight: Ref, m: Tile) -> Tile:
    """The tile [m] of x[M, K] @ weight[0]. A dot would leave all lanes but one idle."""
    dtype = tile.accumulator(x.dtype, weight.dtype)
    total = tile.var((m,), tile.astype(0, dtype))
    for k in tile.loop(x.shape[1]):
        total += tile.sum(tile.astype(x[m, k], dtype) * tile.astype(weight[0, k], dtype), k)
    return total.value


def _byte_product(x: Ref, weight: Ref, m: Tile, n: Tile, types: tuple[DType, DType]) -> Tile:
    """`product` of bytes, for an instruction that takes them as `types`.

    A byte of the other signedness is moved into range, which sums of the factors then make up for:
    a * b = (a - p) * (b - q) + q * (a - p) + p * b.
    """
    p, q = (
        int(plain_dtype(ref.dtype).min - own.min)
        for ref, own in zip((x, weight), types, strict=True)
    )
    zero = tile.astype(0, DType.INT32)
    total, of_rows, of_columns = tile.var((m, n), zero), tile.var((m,), zero), tile.var((n,), zero)
    for k in tile.loop(x.shape[1]):
        a, b = _recoded(x[m, k], types[0]), weight[n, k]
        total += tile.dot(a, _recoded(b, types[1]), k)
        if q:
            of_rows += tile.sum(tile.astype(a, DType.INT32), k)
        if p:
            of_columns += tile.sum(tile.astype(b, DType.INT32), k)
    return total.value + q * of_rows.value + p * of_columns.value


def _recoded(x: Tile, dtype: DType) -> Tile:
    """A byte as far above the lowest value of `dtype` as it is above that of its own type."""
    return x if x.dtype is dtype else tile.bitcast(tile.bitcast(x, DType.UINT8) ^ 0x80, dtype)


def rounds_factors(target: TileTarget, precision: Precision) -> bool:
    """Whether products of any two floats take them as BF16."""
    types = (
        {x.lhs for x in target.dot_instructions},
        {x.operand for x in target.matrix_instructions},
    )
    return precision is Precision.BF16 and any(DType.BF16 in each for each in types)


def rounded_factor(x: Node) -> Node:
    return x.astype(DType.BF16) if x.dtype in _NARROWABLE else x


def converted_in_passing(x: Node, dtype: DType) -> Node:
    """A cast that is made wherever its result is read, and never stored."""
    return x.builder.custom("converted", [x], [TensorType(x.shape, dtype)])[0]


def _converted(at: Position, result: TensorType, x: Ref) -> Tile:
    return x[at]


def _needs_rounding(x: TensorType, weight: TensorType) -> bool:
    is_deep = not is_nonnegative(_LEAST_ROUNDED_DEPTH - 1 - x.shape[-1])
    are_floats = x.dtype in _NARROWABLE and plain_dtype(weight.dtype) in _NARROWABLE
    are_rounded = x.dtype is weight.dtype is DType.BF16
    return is_deep and are_floats and not are_rounded


def _round_factors(x: Node, weight: Node) -> Sequence[Node]:
    """The right factor is staged anyway, so master weights need no narrow copy."""
    if not _needs_rounding(x.type, weight.type):
        return x, weight
    if weight.dtype is not DType.BF16:
        weight = converted_in_passing(weight, DType.BF16)
    return rounded_factor(x), weight


def _narrow_input(
    target: TileTarget, precision: Precision, x: Node, weight: Node
) -> Sequence[Node]:
    """Bring `x` down to the weight's precision, where the dot instructions are faster."""
    if not isinstance(x.dtype, Quantized) and (formats := activation_formats(target, weight.dtype)):
        is_coarse = precision is Precision.INT8 and INT8_SHIFTED in formats
        x = x.apply("quantize", x, dtype=Quantized(INT8_SHIFTED if is_coarse else formats[0]))
    elif x.dtype is DType.FP32 and weight.dtype is DType.BF16:
        x = x.apply("cast", x, dtype=DType.BF16)
    return x, weight


def narrow_weight(weight: Node, run: Dim, target: TileTarget, precision: Precision) -> Node:
    """A constant weight[N, K] in the type that `precision` asks for. A dot takes `run` of K."""
    if precision not in (Precision.BF16, Precision.INT8) or weight.dtype not in _NARROWABLE:
        return weight
    blocks = Quantized(INT8_BLOCKS)
    has_blocks = exact_div(run, INT8_BLOCKS.group) and activation_formats(target, blocks)
    if precision is Precision.INT8 and has_blocks and weight.shape[0] != 1:
        return weight.apply("quantize", weight, dtype=blocks)
    return weight.astype(DType.BF16)


def product_kernel(source: tile.Source, context: ExecutionContext, precision: Precision) -> Kernel:
    """The entry of a kernel that multiplies its first input by a weight, its second."""
    is_exact = precision is Precision.ACCURACY
    prepare = None if is_exact else partial(_narrow_input, context.device.target, precision)
    return Kernel(source, writes_rows=True, weights={1: 0}, prepare=prepare)


def _linear(context: ExecutionContext, precision: Precision) -> Kernel:
    target = context.device.target

    def prepare(x: Node, weight: Node) -> Sequence[Node]:
        x, weight = _narrow_input(target, precision, x, weight)
        return (x, weight) if isinstance(weight.dtype, Quantized) else _round_factors(x, weight)

    kernel = product_kernel(linear, context, precision)
    return replace(kernel, prepare=prepare) if rounds_factors(target, precision) else kernel


def _fixed_linear(context: ExecutionContext, precision: Precision) -> Decomposition:
    def build(x: Node, weight: Node, *, dtype: DType) -> Node:
        weight = narrow_weight(weight, weight.shape[1], context.device.target, precision)
        return x.apply("linear", x, weight, dtype=dtype)

    return Decomposition(build)


def _sum_long_vectors(a: Node, b: Node, *, dtype: DType) -> Sequence[Node]:
    """The product of two vectors would be one task, where a sum is shared among threads."""
    is_long = a.shape[-2] == b.shape[-1] == 1 and is_nonnegative(a.shape[-1] - _LONG_VECTOR)
    if not (is_long and a.dtype is b.dtype is dtype and dtype.is_float):
        return a, b
    terms = a.astype(dtype.compute) * b.reshape((*b.shape[:-2], 1, a.shape[-1])).astype(
        dtype.compute
    )
    total = a.apply("sum", terms, axes=(-1,), keepdims=True)
    return total, a.apply("full", 1, shape=(1, 1), dtype=dtype)


def _rounded_matmul(a: Node, b: Node, *, dtype: DType) -> Node:
    factors = _round_factors(*_sum_long_vectors(a, b, dtype=dtype))
    return a.apply("matmul", *factors, dtype=dtype)


def _matmul(context: ExecutionContext, precision: Precision) -> Kernel | PerOperation:
    target = context.device.target
    options = {"target": target} if target.dot_instructions else {}
    kernel = Kernel(matmul, writes_rows=True, prepare=_sum_long_vectors, options=options)

    def choose(op: OperationIr) -> Kernel | Decomposition:
        # Patterns are sought after `prepare`, whose casts would hide attention's from them.
        a, b = op.inputs()
        is_rounded = op.results[0].dtype in _NARROWABLE and _needs_rounding(a.type, b.type)
        return Decomposition(_rounded_matmul) if is_rounded else kernel

    return PerOperation(choose) if rounds_factors(target, precision) else kernel


GATED_LINEARS = [
    FusedOpMeta(
        Pattern(
            "multiply", Pattern(name, Pattern("linear", "x", "gate")), Pattern("linear", "x", "up")
        ),
        "gated_linear",
    )
    for name in ("silu", "gelu")
]

FACTORIES: dict[str, Factory] = {
    "linear": _linear,
    "fixed_linear": _fixed_linear,
    "gated_linear": lambda *_: Kernel(gated_linear, writes_rows=True, weights={1: 0, 2: 0}),
    "matmul": _matmul,
    "converted": lambda *_: Element(_converted, Reads.SAME_PLACE, is_free=True),
}
