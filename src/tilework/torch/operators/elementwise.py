"""Elementwise operators. Operands are converted to the type that PyTorch would compute in."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from tilework import nn
from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.ir import as_dtype
from tilework.tensor import Tensor
from tilework.torch.operators.table import Call, converted, filled, fitted, row

Formula = Callable[..., Tensor]


def _operands(call: Call, dtype: DType, *given: Any) -> list[Any]:
    shape = call.shape
    numbers = [converted(x, dtype) if isinstance(x, Tensor | int | float) else x for x in given]
    return [fitted(x, shape) if isinstance(x, Tensor) else x for x in numbers]


def _arithmetic(names: str, formula: Formula) -> None:
    @row(names)
    def _(call: Call, *given: Any, **options: Any) -> Tensor:
        x, *others = _operands(call, call.wide, *given)
        if not any(isinstance(each, Tensor) for each in (x, *others)):
            x = filled((), x, call.wide)
        return formula(x, *others, **options)


def _comparison(name: str, formula: Formula) -> None:
    @row(name)
    def _(call: Call, *given: Any) -> Tensor:
        # A symbolic number promotes as any other of its kind.
        kinds = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
        a, b = (kinds.get(type(x), x) for x in (call.traced(0), call.traced(1)))
        return formula(*_operands(call, as_dtype(torch.result_type(a, b)), *given))


def _scaled(x: Any, alpha: Any) -> Any:
    return x if not isinstance(alpha, Tensor) and alpha == 1 else x * alpha


@row("add")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    a, b, alpha = _operands(call, call.wide, a, b, alpha)
    return tw.add(a, converted(_scaled(b, alpha), call.wide))


@row("sub")
def _subtract(call: Call, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    a, b, alpha = _operands(call, call.wide, a, b, alpha)
    return tw.subtract(a, converted(_scaled(b, alpha), call.wide))


@row("rsub")
def _subtract_from(call: Call, a: Any, b: Any, alpha: Any = 1) -> Tensor:
    return _subtract(call, b, a, alpha)


def _is_float(*operands: Any) -> bool:
    return any(isinstance(x, Tensor) and as_dtype(x.dtype).is_float for x in operands)


def _truncated_quotient(a: Any, b: Any) -> Tensor:
    is_rounded_down = tw.logical_and(tw.remainder(a, b) != 0, tw.logical_xor(a < 0, b < 0))
    return tw.floor_divide(a, b) + is_rounded_down


@row("div true_divide")
def _divide(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Tensor:
    a, b = _operands(call, call.wide, a, b)
    if rounding_mode is None:
        return tw.divide(a, b)
    if rounding_mode == "floor":
        return tw.floor_divide(a, b)
    if call.dtype.is_float:
        return tw.trunc(tw.divide(a, b).astype(call.dtype))
    return _truncated_quotient(a, b)


def _fmod(a: Any, b: Any) -> Tensor:
    if _is_float(a, b):
        return tw.copysign(tw.remainder(abs(a), abs(b)), a)
    return tw.subtract(a, _truncated_quotient(a, b) * b)


# The exponents for which PyTorch has a formula of its own.
_POWERS: dict[float, Formula] = {
    1: tw.positive,
    2: tw.square,
    3: lambda x: x * x * x,
    0.5: tw.sqrt,
    -0.5: tw.rsqrt,
    -1: tw.reciprocal,
    -2: lambda x: tw.reciprocal(x * x),
}


def _power(x: Any, exponent: Any) -> Tensor:
    is_simple = not isinstance(exponent, Tensor) and exponent in _POWERS
    return _POWERS[exponent](x) if is_simple and _is_float(x) else tw.pow(x, exponent)


def _sign(x: Tensor) -> Tensor:
    return x if x.dtype is DType.BOOL else tw.where(x != x, 0, tw.sign(x))


def _ignoring_nan(extreme: Formula) -> Formula:
    return lambda a, b: tw.where(a != a, b, tw.where(b != b, a, extreme(a, b)))


def _elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    return tw.where(x > 0, _scaled(x, scale), tw.expm1(_scaled(x, input_scale)) * (alpha * scale))


_SAME_NAMES = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_and bitwise_or bitwise_xor ceil copysign cos
    cosh erf exp expm1 floor floor_divide hypot log log10 log1p log2 logaddexp maximum minimum
    reciprocal remainder round rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
for _name in _SAME_NAMES.split():
    _arithmetic(_name, getattr(tw, _name))

_arithmetic("neg", tw.negative)
_arithmetic("mul", tw.multiply)
_arithmetic("fmod", _fmod)
_arithmetic("pow", _power)
_arithmetic("exp2", lambda x: tw.pow(2.0, x))
_arithmetic("sign", _sign)
_arithmetic("fmax", _ignoring_nan(tw.maximum))
_arithmetic("fmin", _ignoring_nan(tw.minimum))
_arithmetic("bitwise_not", tw.bitwise_invert)
_arithmetic("bitwise_left_shift __lshift__", tw.bitwise_left_shift)
_arithmetic("bitwise_right_shift __rshift__", tw.bitwise_right_shift)
_arithmetic("clamp clamp_min", tw.clip)
_arithmetic("clamp_max", lambda x, high: tw.clip(x, None, high))
_arithmetic("hardtanh", lambda x, low=-1, high=1: tw.clip(x, low, high))
_arithmetic("relu", lambda x: nn.relu(x) if _is_float(x) else tw.maximum(x, 0))
_arithmetic("leaky_relu", lambda x, slope=0.01: tw.where(x > 0, x, x * slope))
_arithmetic("elu", _elu)
_arithmetic("gelu", nn.gelu)
_arithmetic("silu", nn.silu)
_arithmetic("hardsigmoid", lambda x: tw.clip(x + 3, 0, 6) / 6)
_arithmetic("hardswish", lambda x: x * tw.clip(x + 3, 0, 6) / 6)

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _comparison(_name, getattr(operator, _name))


def _logic(name: str) -> None:
    row(name)(lambda call, *given: getattr(tw, name)(*_operands(call, DType.BOOL, *given)))


for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _logic(_name)

row("isnan")(lambda call, x: x != x)
row("isinf")(lambda call, x: abs(x) == math.inf if _is_float(x) else x != x)
row("signbit")(lambda call, x: tw.signbit(x) if _is_float(x) else x < 0)
row("nextafter")(lambda call, a, b: tw.nextafter(*_operands(call, call.dtype, a, b)))


@row("where.self")
def _where(call: Call, condition: Tensor, a: Any, b: Any) -> Tensor:
    # PyTorch has wrapped any Python number in a tensor. Patterns look for the number.
    source: Any = call.node.args[2]
    if source.target is torch.ops.aten.scalar_tensor.default and b.dtype is call.dtype:
        b = source.args[0] if isinstance(source.args[0], int | float) else b
    return tw.where(fitted(condition, call.shape), *_operands(call, call.dtype, a, b))


@row("masked_fill")
def _masked_fill(call: Call, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return tw.where(fitted(mask, call.shape), *_operands(call, call.dtype, value, x))
