"""What each instruction set offers, as records."""

from collections.abc import Callable

from tilework.backends.cpu.llvm import VERSION
from tilework.backends.cpu.natives import intrinsic, pinned
from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.instructions import multiply_add
from tilework.tile import DotInstruction
from tilework.tile.targets import HalfSums

FP32, BF16, INT8, UINT8 = DType.FP32, DType.BF16, DType.INT8, DType.UINT8
INT16, INT32 = DType.INT16, DType.INT32


def _accumulate(name: str) -> Callable[[Expr, Expr, Expr], Expr]:
    return lambda total, lhs, rhs: intrinsic(name, total.dtype, total.lanes, total, lhs, rhs)


def _vnni(total: Expr, lhs: Expr, rhs: Expr) -> Expr:
    # It takes its unsigned operand first, and LLVM typed both as words until version 22.
    ordered = (lhs, rhs) if lhs.dtype is UINT8 else (rhs, lhs)
    factors = (ex.bitcast(x, INT8 if VERSION >= (22,) else INT32) for x in ordered)
    return _accumulate(f"x86.avx512.vpdpbusd.{32 * total.lanes}")(total, *factors)


def _halves(name: str) -> Callable[[Expr, Expr, Expr], Expr]:
    return lambda total, lhs, rhs: total + intrinsic(name, INT32, total.lanes, lhs, rhs)


def _avx2_bytes(total: Expr, lhs: Expr, rhs: Expr) -> Expr:
    # The sum of two byte products saturates at 16 bits. Moving the weight's sign to the activation,
    # which is never -128, keeps it within 2 * 128 * 127.
    signed = intrinsic("x86.avx2.psign.b", INT8, 32, lhs, rhs)
    pairs = intrinsic("x86.avx2.pmadd.ub.sw", INT16, 16, abs(rhs), signed)
    return pinned(_halves("x86.avx2.pmadd.wd")(total, pairs, ex.constant((1,) * 16, INT16)))


def _small_bytes(pairs: str, halves: str) -> HalfSums:
    """Against 7-bit activations, no sum of two products saturates: 2 * 255 * 63 fits in 16 bits."""

    def multiply(sums: Expr | None, lhs: Expr, rhs: Expr) -> Expr:
        products = intrinsic(pairs, INT16, lhs.lanes // 2, rhs, lhs)
        return pinned(products if sums is None else sums + products)

    def widen(total: Expr, sums: Expr, unit: int) -> Expr:
        return pinned(_halves(halves)(total, sums, ex.constant((unit,) * sums.lanes, INT16)))

    return HalfSums(multiply, widen)


def _neon_bytes(total: Expr, lhs: Expr, rhs: Expr) -> Expr:
    low, high = (
        ex.convert(ex.shuffle(lhs, half), INT16) * ex.convert(ex.shuffle(rhs, half), INT16)
        for half in (range(8), range(8, 16))
    )
    pairs = intrinsic("aarch64.neon.addp.v8i16", INT16, 8, low, high)
    return total + intrinsic("aarch64.neon.saddlp.v4i32.v8i16", INT32, 4, pairs)


def _portable_bytes(total: Expr, lhs: Expr, rhs: Expr) -> Expr:
    a, b = ex.bitcast(lhs, INT16), ex.bitcast(rhs, INT16)
    pairs = ex.bitcast((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8), INT32)
    return total + (pairs >> 16) + (pairs << 16 >> 16)


def _needs(*features: str) -> frozenset[str]:
    return frozenset(features)


# Best first: name, lanes, depth, the types, the register block, how to emit it, what it requires.
DOT_INSTRUCTIONS = (
    DotInstruction("vfmadd.512", 16, 1, FP32, FP32, FP32, (6, 4), multiply_add, _needs("avx512f")),
    DotInstruction("vfmadd.256", 8, 1, FP32, FP32, FP32, (6, 2), multiply_add, _needs("avx2")),
    DotInstruction("fmla", 4, 1, FP32, FP32, FP32, (5, 4), multiply_add, _needs("neon")),
    DotInstruction("portable float", 4, 1, FP32, FP32, FP32, (4, 2), multiply_add),
    DotInstruction(
        "vdpbf16ps.512",
        *(16, 2, BF16, BF16, FP32, (6, 4)),
        _accumulate("x86.avx512bf16.dpbf16ps.512"),
        _needs("avx512bf16"),
    ),
    DotInstruction("vpdpbusd.512", 16, 4, INT8, UINT8, INT32, (6, 2), _vnni, _needs("avx512vnni")),
    DotInstruction("vpdpbusd.512", 16, 4, UINT8, INT8, INT32, (6, 4), _vnni, _needs("avx512vnni")),
    DotInstruction("vpdpbusd.256", 8, 4, INT8, UINT8, INT32, (4, 2), _vnni, _needs("avxvnni")),
    DotInstruction("vpdpbusd.256", 8, 4, UINT8, INT8, INT32, (6, 2), _vnni, _needs("avxvnni")),
    DotInstruction(
        "vpmaddubsw.512, 7 bits",
        *(16, 4, INT8, UINT8, INT32, (6, 2)),
        _small_bytes("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
        _needs("avx512bw"),
        takes_any_value=False,
    ),
    DotInstruction(
        "vpmaddubsw.256, 7 bits",
        *(8, 4, INT8, UINT8, INT32, (4, 2)),
        _small_bytes("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
        _needs("avx2"),
        takes_any_value=False,
    ),
    DotInstruction(
        "vpmaddubsw.256", 8, 4, INT8, INT8, INT32, (4, 2), _avx2_bytes, _needs("avx2"), False
    ),
    DotInstruction(
        "vpmaddwd.512",
        *(16, 2, INT16, INT16, INT32, (6, 4)),
        _halves("x86.avx512.pmaddw.d.512"),
        _needs("avx512bw"),
    ),
    DotInstruction(
        "vpmaddwd.256",
        *(8, 2, INT16, INT16, INT32, (4, 2)),
        _halves("x86.avx2.pmadd.wd"),
        _needs("avx2"),
    ),
    DotInstruction(
        "sdot",
        *(4, 4, INT8, INT8, INT32, (4, 2)),
        _accumulate("aarch64.neon.sdot.v4i32.v16i8"),
        _needs("dotprod"),
    ),
    DotInstruction("smull", 4, 4, INT8, INT8, INT32, (4, 2), _neon_bytes, _needs("neon"), False),
    DotInstruction(
        "portable bytes", 4, 4, INT8, INT8, INT32, (2, 2), _portable_bytes, _needs(), False
    ),
)
