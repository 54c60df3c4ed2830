"""Gradients of elementwise operations. At a kink or a tie they are PyTorch's."""

import math
from collections.abc import Callable
from typing import Any

from tilework.autodiff.rule import (
    Constant,
    Entry,
    Gradients,
    Refusal,
    Rule,
    Use,
    entries,
    where,
    widened,
    zeros,
)
from tilework.ir import Node, Scalar
from tilework.ops.implementation import call

# `partial(g, y, *operands)` is one operand's gradient, where the result `y` has the gradient `g`.
Partial = Callable[..., Node]


def _by_partials(*partials: Partial) -> Rule:
    """Narrow floats are widened, so that a gradient is rounded only once."""

    def rule(use: Use, g: Node, *operands: Node | Scalar, **attributes: Any) -> Gradients:
        y = use.result
        nodes = [
            y.apply("full", x, shape=(), dtype=y.dtype) if isinstance(x, Scalar) else x
            for x in operands
        ]
        wide = [widened(x) for x in (g, y, *nodes)]
        return [
            call(partial, attributes, *wide) if is_wanted else None
            for partial, is_wanted in zip(partials, use.wanted, strict=True)
        ]

    return rule


def _of(name: str, *operands: Node) -> Node:
    return operands[0].apply(name, *operands)


def _gelu(g: Node, y: Node, x: Node, *, approximate: str) -> Node:
    if approximate == "tanh":
        scale, square = math.sqrt(8 / math.pi), x * x
        share = _of("sigmoid", x * (scale + 0.044715 * scale * square))
        return g * share * (1 + (1 - share) * x * (scale + 3 * 0.044715 * scale * square))
    density = _of("exp", x * x * -0.5) * (1 / math.sqrt(math.tau))
    return g * (0.5 + 0.5 * _of("erf", x * math.sqrt(0.5)) + x * density)


def _silu(g: Node, y: Node, x: Node) -> Node:
    share = _of("sigmoid", x)
    return g * share * (1 + x * (1 - share))


def _unless_beaten(g: Node, is_beaten: Node, is_tied: Node) -> Node:
    return where(is_beaten, 0.0, where(is_tied, g * 0.5, g))


def _over_radius_squared(numerator: Node, a: Node, b: Node) -> Node:
    square = a * a + b * b
    return where(square == 0, 0.0, numerator / square)


_pow_of_tensors = _by_partials(
    lambda g, y, a, b: where(b == 0, 0.0, g * b * a ** where(b == 0, 1.0, b - 1)),
    lambda g, y, a, b: g * where((a == 0) & (b >= 0), 0.0, y * _of("log", a)),
)


def _pow(use: Use, g: Node, base: Node | Scalar, exponent: Node | Scalar) -> Gradients:
    """Squares and cubes are common, and a product is far cheaper than a power."""
    match base, exponent:
        case Node() as x, Scalar(value=2 | 3 as power):
            return [widened(g) * power * (widened(x) if power == 2 else widened(x) ** 2)]
    return _pow_of_tensors(use, g, base, exponent)


def _where(use: Use, g: Node, condition: Node | Scalar, *choices: Node | Scalar) -> Gradients:
    return None, g.apply("where", condition, g, 0.0), g.apply("where", condition, 0.0, g)


_PARTIALS: dict[str, tuple[Partial, ...]] = {
    "abs": (lambda g, y, x: g * _of("sign", x),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1),),
    "log2": (lambda g, y, x: g / (x * math.log(2)),),
    "log10": (lambda g, y, x: g / (x * math.log(10)),),
    "erf": (lambda g, y, x: g * _of("exp", -(x * x)) * (2 / math.sqrt(math.pi)),),
    "sqrt": (lambda g, y, x: g / (y + y),),
    "rsqrt": (lambda g, y, x: g * -0.5 * y * y * y,),
    "reciprocal": (lambda g, y, x: -g * y * y,),
    "sin": (lambda g, y, x: g * _of("cos", x),),
    "cos": (lambda g, y, x: -g * _of("sin", x),),
    "tan": (lambda g, y, x: g * (1 + y * y),),
    "asin": (lambda g, y, x: g * _of("rsqrt", (1 - x) * (1 + x)),),
    "acos": (lambda g, y, x: -g * _of("rsqrt", (1 - x) * (1 + x)),),
    "atan": (lambda g, y, x: g / (1 + x * x),),
    "sinh": (lambda g, y, x: g * _of("cosh", x),),
    "cosh": (lambda g, y, x: g * _of("sinh", x),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "asinh": (lambda g, y, x: g * _of("rsqrt", x * x + 1),),
    "acosh": (lambda g, y, x: g * _of("rsqrt", (x - 1) * (x + 1)),),
    "atanh": (lambda g, y, x: g / ((1 - x) * (1 + x)),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    # The next layer keeps the result anyway, so the operand need not be kept.
    "relu": (lambda g, y, x: where(y <= 0, 0.0, g),),
    "silu": (_silu,),
    "gelu": (_gelu,),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "remainder": (lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)),
    "maximum": (
        lambda g, y, a, b: _unless_beaten(g, a < b, a == b),
        lambda g, y, a, b: _unless_beaten(g, b < a, a == b),
    ),
    "minimum": (
        lambda g, y, a, b: _unless_beaten(g, a > b, a == b),
        lambda g, y, a, b: _unless_beaten(g, b > a, a == b),
    ),
    "clip": (
        lambda g, y, x, low, high: where((x >= low) & (x <= high), g, 0.0),
        lambda g, y, x, low, high: where((x < low) & (low < high), g, 0.0),
        lambda g, y, x, low, high: where((x > high) | (high < low), g, 0.0),
    ),
    "atan2": (
        lambda g, y, a, b: g * _over_radius_squared(b, a, b),
        lambda g, y, a, b: g * _over_radius_squared(-a, a, b),
    ),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "logaddexp": (
        lambda g, y, a, b: g / (1 + _of("exp", b - a)),
        lambda g, y, a, b: g / (1 + _of("exp", a - b)),
    ),
    "copysign": (
        lambda g, y, a, b: g * _of("sign", a) * _of("sign", y),
        lambda g, y, a, b: zeros(b),
    ),
    "nextafter": (lambda g, y, a, b: g, lambda g, y, a, b: zeros(b)),
}

RULES: dict[str, Entry] = {
    **{name: _by_partials(*partials) for name, partials in _PARTIALS.items()},
    # Rounding to another type passes the gradient straight through.
    **entries("cast quantize dequantize", lambda use, g, x: [g]),
    "barrier": lambda use, g, x, signal: [g],
    "negative": lambda use, g, x: [-g],
    "add": lambda use, g, a, b: [g, g],
    "subtract": lambda use, g, a, b: [g, -g],
    "pow": _pow,
    "where": _where,
    "bitcast": Refusal("Convert with `astype`"),
    **entries(
        """
        stop_gradient sign round floor ceil trunc floor_divide
        equal not_equal less less_equal greater greater_equal isnan isinf isfinite signbit
        logical_not logical_and logical_or logical_xor
        bitwise_invert bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
        """,
        Constant(),
    ),
}
