"""Symbolic sizes: integer polynomials over non-negative symbols, with floor division.

Arithmetic always returns the canonical form, so `==` compares sizes and a constant is an `int`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import msgspec

from tilework.dtypes.dtype import Size
from tilework.errors import ArgumentError, ShapeError

T = TypeVar("T")

_HIGHEST_DEGREE = 16


class Quotient(msgspec.Struct, frozen=True, array_like=True):
    """`numerator // divisor`. The numerator's coefficients are positive, so it is not negative."""

    numerator: "Expr"
    divisor: int

    def __post_init__(self) -> None:
        if self.divisor < 2:
            raise ShapeError(f"A quotient's divisor is at least 2, not {self.divisor}. Use `//`.")

    def __str__(self) -> str:
        numerator = str(self.numerator)
        return f"({numerator if numerator.isidentifier() else f'({numerator})'}//{self.divisor})"


Factor: TypeAlias = str | Quotient


class Term(msgspec.Struct, frozen=True, array_like=True):
    coefficient: int
    factors: tuple[Factor, ...] = ()


class Expr(msgspec.Struct, frozen=True):
    """A size that is known only at run time. Start from `symbol`."""

    # Highest degree first.
    terms: tuple[Term, ...]

    def __add__(self, other: "Dim") -> "Dim":
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: "Dim") -> "Dim":
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(
            Term(a.coefficient * b.coefficient, tuple(sorted(a.factors + b.factors, key=str)))
            for a in self.terms
            for b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Dim":
        return self * -1

    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: "Dim") -> "Dim":
        return -self + other

    def __floordiv__(self, divisor: int) -> "Dim":
        if not isinstance(divisor, int) or divisor <= 0:
            raise ShapeError(f"Cannot divide {self} by {divisor}. Divide by a positive constant.")
        whole = _collect(Term(term.coefficient // divisor, term.factors) for term in self.terms)
        return whole + _divide_remainder(self - whole * divisor, divisor)

    def __mod__(self, divisor: int) -> "Dim":
        return self - self // divisor * divisor

    def __repr__(self) -> str:
        text = ""
        for term in self.terms:
            magnitude = abs(term.coefficient)
            parts = term.factors if magnitude == 1 and term.factors else (magnitude, *term.factors)
            text += (" - " if term.coefficient < 0 else " + ") + "*".join(map(str, parts))
        return text[3:] if text.startswith(" + ") else f"-{text[3:]}"


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def symbol(name: str) -> Expr:
    """A size that is bound, by this name, each time a Program runs."""
    if not name.isidentifier():
        raise ArgumentError(f"{name!r} cannot name a symbol. Use a Python identifier.")
    return Expr((Term(1, (name,)),))


def symbols(dim: Dim) -> frozenset[str]:
    """The names of the symbols in a size."""
    names: set[str] = set()
    for term in _terms(dim):
        for factor in term.factors:
            names |= {factor} if isinstance(factor, str) else symbols(factor.numerator)
    return frozenset(names)


def is_tame(dim: Dim) -> bool:
    """Whether it is worth multiplying out. No tensor's size has as many factors as this allows."""
    return isinstance(dim, int) or len(dim.terms[0].factors) <= _HIGHEST_DEGREE


def evaluate(dim: Dim, values: Mapping[str, T]) -> T | int:
    """`dim` with a value for each symbol: an integer, or anything that has `+`, `*` and `//`."""
    if isinstance(dim, int):
        return dim
    total: Any = None
    for term in dim.terms:
        factors = [_evaluate_factor(factor, values) for factor in term.factors]
        if term.coefficient != 1 or not factors:
            factors.append(term.coefficient)
        product = factors[0]
        for factor in factors[1:]:
            product = product * factor
        total = product if total is None else total + product
    result: T = total
    return result


def estimated(dim: Dim, length: int = 512) -> int:
    """`dim` if each length that is not yet known is taken for this one."""
    return dim if isinstance(dim, int) else evaluate(dim, dict.fromkeys(symbols(dim), length))


def element_count(shape: Iterable[Dim]) -> Dim:
    """The product of the shape's sizes."""
    count: Dim = 1
    for dim in shape:
        count = count * dim
    return count


def ceil_div(dim: Size, divisor: int) -> Size:
    """The quotient, rounded up."""
    size: Any = dim
    quotient: Size = (size + divisor - 1) // divisor
    return quotient


def round_up(dim: Size, multiple: int) -> Size:
    """The least multiple that is not below `dim`."""
    count: Any = ceil_div(dim, multiple)
    rounded: Size = count * multiple
    return rounded


def exact_div(a: Dim, b: Dim) -> Dim | None:
    """`a / b`, or `None` unless that is provably a whole number."""
    if b == 0:
        return None
    quotient: Dim = 0
    divisor = _terms(b)[0]
    while a != 0:
        leading = _terms(a)[0]
        spare = Counter(leading.factors)
        spare.subtract(divisor.factors)
        if leading.coefficient % divisor.coefficient or min(spare.values(), default=0) < 0:
            return None
        step = _collect([Term(leading.coefficient // divisor.coefficient, (*spare.elements(),))])
        quotient, a = quotient + step, a - step * b
    return quotient


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved for all values of its symbols."""
    if isinstance(dim, int):
        return dim >= 0
    terms = dim.terms
    if all(term.coefficient >= 0 for term in terms):
        return True
    # Replace one quotient by the bound on it that is worst for its term, and try again.
    for term in sorted(terms, key=lambda term: term.coefficient):
        for position, factor in enumerate(term.factors):
            if isinstance(factor, Quotient):
                slack = factor.divisor - 1
                bound = factor.numerator - (slack if term.coefficient > 0 else 0)
                others = term.factors[:position] + term.factors[position + 1 :]
                scaled = (dim - _collect([term])) * factor.divisor
                scaled += _collect([Term(term.coefficient, others)]) * bound
                return is_nonnegative(scaled + slack)
    return False


def _terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Expr) else (Term(dim),)


def _collect(terms: Iterable[Term]) -> Dim:
    totals: Counter[tuple[Factor, ...]] = Counter()
    for term in terms:
        totals[term.factors] += term.coefficient
    kept = [Term(total, factors) for factors, total in totals.items() if total]
    if not any(term.factors for term in kept):
        return totals[()]
    kept.sort(key=lambda term: (-len(term.factors), [str(factor) for factor in term.factors]))
    return Expr(tuple(kept))


def _divide_remainder(remainder: Dim, divisor: int) -> Dim:
    """`remainder // divisor`, where every coefficient lies in [0, divisor)."""
    if isinstance(remainder, int):
        return 0
    common = math.gcd(divisor, *(term.coefficient for term in remainder.terms if term.factors))
    if common > 1:
        return remainder // common // (divisor // common)
    for term in remainder.terms:
        match term:
            case Term(1, (Quotient(numerator, inner),)):
                # (n // a + r) // b == (n + a*r) // (a*b)
                return (numerator + (remainder - Expr((term,))) * inner) // (inner * divisor)
    return Expr((Term(1, (Quotient(remainder, divisor),)),))


def _evaluate_factor(factor: Factor, values: Mapping[str, Any]) -> Any:
    if isinstance(factor, Quotient):
        return evaluate(factor.numerator, values) // factor.divisor
    if factor not in values:
        raise ShapeError(f"The symbol {factor!r} has no value. Give an input a size of {factor}.")
    return values[factor]
