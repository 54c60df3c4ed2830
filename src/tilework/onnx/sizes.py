"""Symbolic sizes while a model is traced, and the assumptions under which the trace holds.

Each symbol has an example: its value in the run that is being traced. A question that algebra
cannot settle is answered from the examples, and the answer becomes a guard for later runs.
"""

import hashlib
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Literal

import msgspec
import numpy as np

from tilework.errors import ShapeError
from tilework.ir.dims import Dim, Expr, evaluate, exact_div, is_nonnegative, symbol

Function = Literal["min", "max", "divide", "scale"]
_FUNCTIONS: dict[Function, Callable[[int, int], int]] = {
    "min": min,
    "max": max,
    "divide": operator.floordiv,
    # The factor comes as the bits of an FP32.
    "scale": lambda size, bits: int(np.float32(size) * np.int32(bits).view(np.float32)),
}
DERIVED = "derived_"
_NEARLY_EMPTY = 2
_FINEST_RATIO = 4096


class Guard(msgspec.Struct, frozen=True, array_like=True, tag=True):
    size: Expr
    relation: Literal["==", "!=", ">="]

    def holds(self, values: dict[str, int]) -> bool:
        size = evaluate(self.size, values)
        return size >= 0 if self.relation == ">=" else (size == 0) == (self.relation == "==")


class Derived(msgspec.Struct, frozen=True, array_like=True, tag=True):
    """A symbol for a size that is no polynomial. The host computes it before each run."""

    name: str
    function: Function
    left: Dim
    right: Dim

    def holds(self, values: dict[str, int]) -> bool:
        """Give the symbol its value, which like any symbol's must not be negative."""
        left, right = evaluate(self.left, values), evaluate(self.right, values)
        if self.function == "divide" and right == 0:
            return False
        values[self.name] = _FUNCTIONS[self.function](left, right)
        return values[self.name] >= 0


def name_symbol(prefix: str, *origin: object) -> str:
    """The same name for the same origin in every process, since traces are cached."""
    digest = hashlib.sha256(repr((prefix, origin)).encode()).hexdigest()
    return f"{re.sub(r'^[0-9]|[^A-Za-z0-9]', '_', prefix)}_{digest[:10]}"


class Sizes:
    """Compares sizes, and does the arithmetic that `Expr` cannot."""

    def __init__(self, examples: dict[str, int]) -> None:
        self.examples = dict(examples)
        # In order: a guard may speak of a symbol that was derived before it.
        self.assumptions: dict[Guard | Derived, None] = {}

    def example(self, size: Dim) -> int:
        return evaluate(size, self.examples)

    def less(self, a: Dim, b: Dim) -> bool:
        is_less = self.example(a) < self.example(b)
        margin = b - a - 1 if is_less else a - b
        if isinstance(margin, Expr) and not is_nonnegative(margin):
            self.assumptions[Guard(margin, ">=")] = None
        return is_less

    def equal(self, a: Dim, b: Dim) -> bool:
        gap = a - b
        is_equal = self.example(gap) == 0
        if isinstance(gap, Expr) and not (is_nonnegative(gap - 1) or is_nonnegative(-gap - 1)):
            self.assumptions[Guard(gap, "==" if is_equal else "!=")] = None
        return is_equal

    def fixed(self, size: Dim) -> int:
        """Its value in this run. Any other value will take a compilation of its own."""
        self.equal(size, value := self.example(size))
        return value

    def minimum(self, a: Dim, b: Dim) -> Dim:
        if is_nonnegative(a - b) or is_nonnegative(b - a):
            return b if is_nonnegative(a - b) else a
        return self._derive("min", a, b) or (a if self.less(a, b) else b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        if is_nonnegative(a - b) or is_nonnegative(b - a):
            return a if is_nonnegative(a - b) else b
        return self._derive("max", a, b) or (b if self.less(a, b) else a)

    def at_most(self, size: Dim, bound: Dim) -> Dim:
        """`minimum`, but by a guard if only a nearly empty axis could make a difference.

        That keeps sizes such as those of `x[:1]` and `x[1:]` plain.
        """
        if _is_nearly_settled(size - bound):
            return bound if self._exceeds(size, bound) else size
        return self.minimum(size, bound)

    def at_least(self, size: Dim, bound: Dim) -> Dim:
        """`maximum`, in the manner of `at_most`."""
        if _is_nearly_settled(size - bound):
            return size if self._exceeds(size, bound) else bound
        return self.maximum(size, bound)

    def floor_divide(self, a: Dim, b: Dim) -> Dim:
        if self.equal(b, 0):
            raise ShapeError(f"The size {a} is divided by zero. Check the inputs' shapes.")
        if self.less(b, 0):
            return self.floor_divide(-a, -b)
        if isinstance(b, int):
            return a // b
        if (quotient := exact_div(a, b)) is not None:
            return quotient
        return self._derive("divide", a, b) or a // self.fixed(b)

    def scale(self, size: Dim, factor: float) -> Dim:
        """The product rounded to FP32 and then down, which is how 10 times 0.7 comes to 7."""
        bits = int(np.float32(factor).view(np.int32))
        if isinstance(size, int):
            return _FUNCTIONS["scale"](size, bits)
        exact = self._derive("scale", size, bits) or 0
        # As a fraction it can cancel against other sizes.
        ratio = Fraction(factor).limit_denominator(_FINEST_RATIO)
        plain = size * ratio.numerator // ratio.denominator
        return plain if self.equal(plain, exact) else exact

    def _exceeds(self, a: Dim, b: Dim) -> bool:
        """Whether `a > b`. A tie goes the way that long axes go, and so needs no other trace."""
        return not self.less(a, b) if is_nonnegative(a - b + _NEARLY_EMPTY) else self.less(b, a)

    def _derive(self, function: Function, a: Dim, b: Dim) -> Expr | None:
        derived = Derived(name_symbol(DERIVED + function, a, b), function, a, b)
        if not derived.holds(self.examples):
            return None
        self.assumptions[derived] = None
        return symbol(derived.name)


def _is_nearly_settled(gap: Dim) -> bool:
    return is_nonnegative(gap + _NEARLY_EMPTY) or is_nonnegative(_NEARLY_EMPTY - gap)
