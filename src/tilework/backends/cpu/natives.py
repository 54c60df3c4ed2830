"""The instructions that replace lowering's expansions, as records."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr

FP16, FP32, FP64, UINT8, INT32 = DType.FP16, DType.FP32, DType.FP64, DType.UINT8, DType.INT32


@dataclass(frozen=True)
class Native:
    """An instruction for one of lowering's expansions. It gives `None` for operands it declines."""

    replaces: str
    requires: str
    emit: Callable[..., Expr | None]


def intrinsic(name: str, dtype: DType, lanes: int, *operands: Expr) -> Expr:
    return ex.Operation(dtype, lanes, operands, "intrinsic", f"llvm.{name}")


def pinned(x: Expr) -> Expr:
    """`x`, computed at this point. Free to reorder sums, LLVM spills most of 16 x86 registers."""
    return ex.Operation(x.dtype, x.lanes, (x,), "pinned", None)


def _byte_shuffle(name: str, width: int, index_bits: int) -> Callable[[Expr, Expr], Expr | None]:
    def emit(table: Expr, codes: Expr) -> Expr | None:
        if codes.lanes != width:
            return None
        # Repeating the table makes the index's upper bits harmless, if it looks at only six.
        repeated = ex.shuffle(table, (lane % 16 for lane in range(width)))
        return intrinsic(name, UINT8, width, repeated, codes if index_bits == 6 else codes & 15)

    return emit


def _scalef(x: Expr, exponent: Expr) -> Expr | None:
    lanes = 512 // x.dtype.bits
    if x.lanes % lanes:
        return None
    exponent = ex.broadcast(exponent, x.lanes)
    if x.lanes > lanes:
        halves = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
        low, high = (ex.apply("ldexp", ex.shuffle(x, h), ex.shuffle(exponent, h)) for h in halves)
        return ex.shuffle(low, range(x.lanes), high)
    every_lane, current_rounding = ex.constant(-1, DType[f"INT{lanes}"]), ex.constant(4, INT32)
    name = f"x86.avx512.mask.scalef.{'ps' if x.dtype is FP32 else 'pd'}.512"
    return intrinsic(name, x.dtype, lanes, x, exponent, x, every_lane, current_rounding)


def _quotient(widest: int, a: Expr, b: Expr) -> Expr | None:
    """Vectors divide only as floats, which is exact for integers that have a digit to spare.

    `widest` is the most bits that a vector conversion takes. LLVM multiplies for a constant.
    """
    dtype = a.dtype
    if a.lanes == b.lanes == 1 or isinstance(b, ex.Constant) or dtype.bits > widest:
        return None
    whole, real = (INT32, FP32) if dtype.bits < 32 else (dtype, FP64)
    above, below = (ex.convert(ex.convert(x, whole), real) for x in (a, b))
    if dtype.bits == 64:
        is_large = ex.bitcast(abs(a), DType.UINT64) >= 1 << 52
        return ex.branch(is_large, a / b, ex.convert(above / below, dtype))
    # One inverse serves every lane. It is a little large, so that no whole quotient falls short.
    ratio = above * ((1 + 2.0 ** -(dtype.bits + 4)) / below) if b.lanes == 1 else above / below
    return ex.convert(ex.convert(ratio, whole), dtype)


# Best first.
NATIVES = (
    Native("lookup_nibbles", "avx512vbmi", _byte_shuffle("x86.avx512.permvar.qi.512", 64, 6)),
    Native("lookup_nibbles", "avx512bw", _byte_shuffle("x86.avx512.pshuf.b.512", 64, 8)),
    Native("lookup_nibbles", "avx2", _byte_shuffle("x86.avx2.pshuf.b", 32, 8)),
    Native("lookup_nibbles", "avx2", _byte_shuffle("x86.ssse3.pshuf.b.128", 16, 8)),
    Native("lookup_nibbles", "neon", _byte_shuffle("aarch64.neon.tbl1.v16i8", 16, 8)),
    Native("ldexp", "avx512f", _scalef),
    *(Native("quotient", name, partial(_quotient, 64)) for name in ("avx512dq", "neon")),
    Native("quotient", "sse4.2", partial(_quotient, 32)),
    *(Native("product_error", name, lambda a, b, p: ex.fma(a, b, -p)) for name in ("fma", "neon")),
    *(Native("widen_FP16", name, lambda x: ex.convert(x, FP32)) for name in ("f16c", "neon")),
    *(Native("round_FP16", name, lambda x: ex.convert(x, FP16)) for name in ("f16c", "neon")),
)
