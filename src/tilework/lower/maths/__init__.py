"""The maths functions in FP32 and FP64, as polynomials and arithmetic on bits.

None counts on `fma` being fused. docs/numerics.md gives their error bounds.
"""

from collections.abc import Callable
from functools import partial

from tilework.dtypes import DType
from tilework.lower.expressions import Expr
from tilework.lower.maths.division import floor_divide, remainder
from tilework.lower.maths.exponentials import cosh, exp, expm1, rough_exp, silu, sinh, tanh
from tilework.lower.maths.floats import ldexp, product_error
from tilework.lower.maths.gaussian import erf, gelu, rough_gelu
from tilework.lower.maths.logarithms import (
    acosh,
    asinh,
    atanh,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
)
from tilework.lower.maths.powers import pow
from tilework.lower.maths.trigonometry import acos, asin, atan, atan2, cos, hypot, sin, tan

FUNCTIONS: dict[str, Callable[..., Expr]] = {
    function.__name__: function
    for function in (
        *(exp, expm1, sinh, cosh, tanh, silu, erf, gelu, rough_exp, rough_gelu),
        *(log, log2, log10, log1p, asinh, acosh, atanh, logaddexp, pow),
        *(sin, cos, tan, asin, acos, atan, atan2, hypot),
        *(floor_divide, remainder, ldexp, product_error),
    )
}


def _in_pairs(function: Callable[..., Expr], *operands: Expr) -> Expr | None:
    return function(*operands, wide=DType.FP32) if operands[0].dtype is DType.FP32 else None


# The natives of a target that has no FP64, in which these three are otherwise worked out.
WITHOUT_FP64 = {function.__name__: partial(_in_pairs, function) for function in (sin, cos, pow)}
