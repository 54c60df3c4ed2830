"""Arithmetic, logic and the maths functions."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from tilework import tensor as tw
from tilework.ir import Number
from tilework.onnx.operators.arguments import expect_supported, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of


def operand(node: Node, x: Tensor, other: Tensor) -> Tensor | Number:
    """A constant of one element as a number, which is how the compiler's patterns know it."""
    value = node.known(x) if x.size == 1 and x.ndim <= other.ndim else None
    return x if value is None else value.item()


def divide(a: Any, b: Any) -> Tensor:
    """Integers round towards zero."""
    if tw.result_type(a, b).is_float:
        return tw.divide(a, b)
    return tw.add(a // b, (a % b != 0) & ((a < 0) != (b < 0)))


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _binary(function: Callable[[Any, Any], Tensor]) -> Callable[..., Tensor]:
    def row(node: Node, a: Tensor, b: Tensor) -> Tensor:
        right = operand(node, b, a)
        return function(operand(node, a, b) if right is b else a, right)

    return row


def _variadic(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(function, inputs)


_UNARY = {
    "Abs": tw.abs, "Neg": tw.negative, "Sign": tw.sign, "Reciprocal": tw.reciprocal,
    "Floor": tw.floor, "Ceil": tw.ceil, "Round": tw.round, "Sqrt": tw.sqrt,
    "Exp": tw.exp, "Expm1": tw.expm1, "Log": tw.log, "Log1p": tw.log1p,
    "Sin": tw.sin, "Cos": tw.cos, "Tan": tw.tan, "Asin": tw.asin, "Acos": tw.acos, "Atan": tw.atan,
    "Sinh": tw.sinh, "Cosh": tw.cosh, "Asinh": tw.asinh, "Acosh": tw.acosh, "Atanh": tw.atanh,
    "IsNaN": tw.isnan, "Not": tw.logical_not, "BitwiseNot": tw.bitwise_invert,
}  # fmt: skip
_BINARY = {
    "Add": tw.add, "Sub": tw.subtract, "Mul": tw.multiply, "Div": divide,
    "Equal": tw.equal, "Less": tw.less, "LessOrEqual": tw.less_equal,
    "Greater": tw.greater, "GreaterOrEqual": tw.greater_equal,
    "And": tw.logical_and, "Or": tw.logical_or, "Xor": tw.logical_xor,
    "BitwiseAnd": tw.bitwise_and, "BitwiseOr": tw.bitwise_or, "BitwiseXor": tw.bitwise_xor,
}  # fmt: skip
_VARIADIC = {"Sum": tw.add, "Max": tw.maximum, "Min": tw.minimum}

for _name in _UNARY:
    operator(_name)(_unary(_UNARY[_name]))
for _name in _BINARY:
    operator(_name)(_binary(_BINARY[_name]))
for _name in _VARIADIC:
    operator(_name)(_variadic(_VARIADIC[_name]))


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return (reduce(tw.add, map(widened, inputs)) / len(inputs)).astype(dtype_of(inputs[0]))


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return tw.erf(x).astype(dtype_of(x))


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    """With `fmod` the result has the dividend's sign, and otherwise the divisor's."""
    if not fmod:
        return a % b
    return tw.copysign(abs(a) % abs(b), a) if dtype_of(a).is_float else a - divide(a, b) * b


@operator("Pow")
def power(node: Node, x: Tensor, y: Tensor) -> Tensor:
    dtype, exponent = dtype_of(x), operand(node, y, x)
    if not isinstance(exponent, Tensor):
        if exponent == 2:
            return x * x
        if dtype.is_float:
            return x ** float(exponent)
    if dtype_of(y).is_integer:
        y = y.astype(dtype.compute)
    return (x**y).astype(dtype)


@operator("BitShift")
def bit_shift(node: Node, x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    expect_supported(node, "direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return tw.isinf(x) & tw.where(x < 0, bool(detect_negative), bool(detect_positive))
