"""Elementwise functions. Operands broadcast and are promoted, and any may be a Python number."""

import builtins
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tilework.dtypes import DType
from tilework.ir import Number
from tilework.tensor.namespace.arguments import dtype_of, integer
from tilework.tensor.namespace.creation import zeros_like
from tilework.tensor.tensor import Tensor, apply, expect_tensor

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "e", "equal", "erf", "exp",
    "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot", "imag", "inf",
    "isfinite", "isinf", "isnan", "less", "less_equal", "log", "log1p", "log2", "log10",
    "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum",
    "multiply", "nan", "negative", "nextafter", "not_equal", "pi", "positive", "pow", "real",
    "reciprocal", "remainder", "round", "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinh",
    "sqrt", "square", "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip

Operand = Tensor | Number
Function = TypeVar("Function", bound=Callable[..., Tensor])

e, inf, nan, pi = math.e, math.inf, math.nan, math.pi


def _named(name: str, function: Function) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{name}`, element by element."
    return function


def _unary(name: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand, /) -> Tensor:
        return apply(name, x)

    return _named(name, function)


def _binary(name: str) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return apply(name, x1, x2)

    return _named(name, function)


def _rounding(name: str) -> Callable[[Operand], Tensor]:
    def function(x: Operand, /) -> Tensor:
        is_whole = isinstance(x, Tensor) and not dtype_of(x).is_float
        return expect_tensor(x).copy() if is_whole else apply(name, x)

    return _named(name, function)


def _logical(name: str) -> Callable[[Operand, Operand], Tensor]:
    def function(x1: Operand, x2: Operand, /) -> Tensor:
        return apply(name, _truth(x1), _truth(x2))

    return _named(name, function)


def _truth(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x if x.dtype is DType.BOOL else x.astype(DType.BOOL)
    if isinstance(x, np.ndarray):
        return x.astype(bool, copy=False)
    return bool(x) if isinstance(x, int | float | np.generic) else x


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
cos = _unary("cos")
cosh = _unary("cosh")
erf = _unary("erf")
exp = _unary("exp")
expm1 = _unary("expm1")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log1p = _unary("log1p")
log2 = _unary("log2")
log10 = _unary("log10")
negative = _unary("negative")
reciprocal = _unary("reciprocal")
rsqrt = _unary("rsqrt")
sigmoid = _unary("sigmoid")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
tan = _unary("tan")
tanh = _unary("tanh")

ceil = _rounding("ceil")
floor = _rounding("floor")
_round = _rounding("round")
trunc = _rounding("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
remainder = _binary("remainder")
subtract = _binary("subtract")

logical_and = _logical("logical_and")
logical_or = _logical("logical_or")
logical_xor = _logical("logical_xor")


def logical_not(x: Operand, /) -> Tensor:
    """Whether each element is zero."""
    return apply("logical_not", _truth(x))


def pow(x1: Operand, x2: Operand, /) -> Tensor:
    """`x1 ** x2`, element by element."""
    # The operator knows the exponents that have a cheaper form.
    return x1**x2 if isinstance(x1, Tensor) else apply("pow", x1, x2)


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """To the nearest multiple of `10**-decimals`, with ties to even."""
    if integer(decimals, "decimals") == 0:
        return _round(x)
    x = expect_tensor(x)
    dtype, scale = dtype_of(x), 10 ** builtins.abs(decimals)
    if dtype.is_float:
        wide = x.astype(dtype.compute)
        scaled = wide * scale if decimals > 0 else wide / scale
        rounded = _round(scaled) / scale if decimals > 0 else _round(scaled) * scale
        return where(isfinite(scaled), rounded, wide).astype(dtype)
    if decimals > 0:
        return x.copy()
    whole, rest = x // scale, x % scale
    return multiply(whole + (rest + (whole & 1) > scale // 2), scale)


def square(x: Operand, /) -> Tensor:
    """`x * x`."""
    return multiply(x, x)


def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor:
    """`x1` where the condition is not zero, and `x2` elsewhere."""
    if isinstance(condition := _truth(condition), bool):
        tensors = [x for x in (x1, x2) if isinstance(x, Tensor)]
        name, device = "ones" if condition else "zeros", tensors[0].device if tensors else None
        condition = apply(name, shape=(), dtype=DType.BOOL, device=device)
    return apply("where", condition, x1, x2)


def clip(x: Tensor, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x`, brought between the bounds. NaN in any of the three gives NaN."""
    if (dtype := dtype_of(x)).is_integer:
        # A bound that no element can reach need not fit in the type.
        min = builtins.max(min, dtype.min) if isinstance(min, int) else min
        max = builtins.min(max, dtype.max) if isinstance(max, int) else max
    elif dtype.is_float and (min is not None or max is not None):
        # Unlike a tie of `maximum`, an element that lies on a bound keeps all of its gradient.
        return apply("clip", x, -inf if min is None else min, inf if max is None else max)
    raised = x.copy() if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def positive(x: Tensor, /) -> Tensor:
    """`+x`."""
    return expect_tensor(x).copy()


# Every element type is real.


def real(x: Tensor, /) -> Tensor:
    """The real part, which is `x`."""
    return positive(x)


def conj(x: Tensor, /) -> Tensor:
    """The complex conjugate, which is `x`."""
    return positive(x)


def imag(x: Tensor, /) -> Tensor:
    """The imaginary part, which is zero."""
    return zeros_like(x)
