"""Matrix products, for float and quantized weights alike."""

from collections.abc import Sequence
from functools import partial

from tilework import tile
from tilework.dtypes import DType, Quantized
from tilework.ir import Node, plain_dtype
from tilework.lower import activation_formats
from tilework.ops.fused import FusedOpMeta, Pattern
from tilework.ops.implementation import Kernel
from tilework.ops.library.elementwise import silu
from tilework.ops.registry import Factory, Precision
from tilework.runtime import ExecutionContext
from tilework.tile import Ref, Tile, TileTarget, widen


def _product(x: Ref, weight: Ref, m: Tile, n: Tile, narrow: bool = False) -> Tile:
    """The tile [m, n] of x[M, K] @ weight[N, K].T

    With `narrow`, quantized weights and `x` are rounded to BF16, as a matrix unit needs.
    """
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
        out[m, n] = _product(x, weight, m, n, narrow)


@tile.kernel
def gated_linear(out: Ref, x: Ref, gate: Ref, up: Ref, *, narrow: bool = False) -> None:
    """silu(linear(x, gate)) * linear(x, up), each step rounded as it would be alone."""
    rounded = partial(tile.astype, dtype=plain_dtype(out.dtype))
    out, x = out.rows(), x.rows()
    for m, n in tile.grid(*out.shape):
        opening = rounded(silu(widen(rounded(_product(x, gate, m, n, narrow)))))
        out[m, n] = opening * rounded(_product(x, up, m, n, narrow))


@tile.kernel
def matmul(out: Ref, a: Ref, b: Ref) -> None:
    for *batch, m, n in tile.grid(*out.shape, scalars=len(out.shape) - 2):
        out[(*batch, m, n)] = _product(a.matrix(batch), b.matrix(batch).permute((1, 0)), m, n)


def _narrow_input(target: TileTarget, x: Node, weight: Node) -> Sequence[Node]:
    """Bring `x` down to the weight's precision, where the dot instructions are faster."""
    if not isinstance(x.dtype, Quantized) and (formats := activation_formats(target, weight.dtype)):
        x = x.apply("quantize", x, dtype=Quantized(formats[0]))
    elif x.dtype is DType.FP32 and weight.dtype is DType.BF16:
        x = x.apply("cast", x, dtype=DType.BF16)
    return x, weight


def _linear(context: ExecutionContext, precision: Precision) -> Kernel:
    prepare = (
        partial(_narrow_input, context.device.target) if precision is Precision.SPEED else None
    )
    return Kernel(linear, writes_rows=True, weights={1: 0}, prepare=prepare)


GATED_LINEAR = FusedOpMeta(
    Pattern(
        "multiply", Pattern("silu", Pattern("linear", "x", "gate")), Pattern("linear", "x", "up")
    ),
    "gated_linear",
)

FACTORIES: dict[str, Factory] = {
    "linear": _linear,
    "gated_linear": lambda *_: Kernel(gated_linear, writes_rows=True, weights={1: 0, 2: 0}),
    "matmul": lambda *_: Kernel(matmul, writes_rows=True),
}
