"""PyTorch's symbolic integers as Tilework's sizes, and as code that computes them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from tilework.errors import UnsupportedError
from tilework.ir import Dim, TensorType, as_dtype, evaluate, is_nonnegative, symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The example of a size that depends on data. Any that is neither 0 nor 1 orders strides rightly.
_UNKNOWN = 2


class Sizes:
    """Tilework's sizes are polynomials. Any other part of one becomes a symbol of its own."""

    def __init__(self) -> None:
        # What each symbol stands for.
        self.meanings: dict[str, sympy.Expr] = {}
        self._names: dict[sympy.Expr, str] = {}
        self._examples: dict[str, int] = {}

    def dim(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        environment = size.node.shape_env
        return self._convert(environment.simplify(size.node.expr), environment)

    def spec(self, x: torch.Tensor) -> TensorType:
        return TensorType(tuple(map(self.dim, x.shape)), as_dtype(x.dtype))

    def is_negative(self, index: Dim) -> bool:
        """For a comparison that PyTorch has guarded, so that one example decides every call."""
        if is_nonnegative(index):
            return False
        return evaluate(index, self._examples) < 0

    def _convert(self, expression: sympy.Expr, environment: Any) -> Dim:
        def parts() -> list[Any]:
            return [self._convert(part, environment) for part in expression.args]

        match expression, expression.args:
            case sympy.Integer(), _:
                return int(expression)
            case sympy.Add() | sympy.Mul(), terms if all(term.is_integer for term in terms):
                combine = operator.add if expression.is_Add else operator.mul
                combined: Dim = functools.reduce(combine, parts())
                return combined
            case sympy.Pow(), (base, sympy.Integer() as exponent) if exponent > 0:
                return math.prod([self._convert(base, environment)] * int(exponent))
            case FloorDiv() | Mod() | PythonMod(), (_, sympy.Integer() as divisor) if divisor > 0:
                numerator = self._convert(expression.args[0], environment)
                is_quotient = isinstance(expression, FloorDiv)
                return numerator // int(divisor) if is_quotient else numerator % int(divisor)
        bounds = environment.bound_sympy(expression)
        if bounds.lower >= 0 or not expression.is_Symbol:
            return self._symbol(expression, environment)
        if bounds.upper <= 0:
            return -self._symbol(-expression, environment)
        raise UnsupportedError(f"the sign of {expression} is unknown")

    def _symbol(self, expression: sympy.Expr, environment: Any) -> Dim:
        # Names count up, so that equal graphs share a Program whatever Dynamo calls their sizes.
        name = self._names.setdefault(expression, f"s{len(self._names)}")
        self.meanings[name] = expression
        if (value := expression.xreplace(environment.backed_var_to_val)).is_number:
            self._examples[name] = int(value)
        return symbol(name)


def example(size: Any) -> int:
    """The value that a size had when it was traced. Reading it adds no guard."""
    if isinstance(size, int):
        return size
    known, expression = size.node.shape_env.backed_var_to_val, size.node.expr
    return int(expression.xreplace({s: known.get(s, _UNKNOWN) for s in expression.free_symbols}))


def as_function(expression: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    modules = [{"math": math, "torch": torch}]
    function: Callable[..., Any] = sympy.lambdify(symbols, expression, modules, PythonPrinter())
    # FX names a function by its module.
    function.__module__ = __name__
    return function
