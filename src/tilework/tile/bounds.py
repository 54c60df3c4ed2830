"""What can be proved about an index before the kernel runs."""

import math
from typing import NamedTuple

from tilework.ir import Dim, Expr, is_nonnegative, is_tame, symbol
from tilework.tile import ir


class Interval(NamedTuple):
    """Both ends belong to it. `None` is no bound."""

    low: Dim | None = None
    high: Dim | None = None


class Bounds:
    """The interval of each index of a kernel."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._intervals: dict[ir.Value, Interval] = {}
        # For a statement that runs only if a size is not negative, that size.
        self._given: dict[ir.Statement, Dim] = {}
        for statement in kernel.statements():
            match statement:
                case ir.Value(dtype=ir.INDEX):
                    self._intervals[statement] = self._derive(statement)
                case ir.When(ir.Apply(name="less_equal", operands=(a, b)), body):
                    if (margin := _add(self.of(b).high, self.of(a).low, -1)) is not None:
                        self._given |= dict.fromkeys(ir.walk(body), margin)

    def of(self, value: ir.Value) -> Interval:
        return self._intervals.get(value, Interval())

    def inside(self, index: ir.Value, size: Dim) -> bool:
        low, high = self.of(index)
        return _at_most(0, low) and _at_most(high, size - 1)

    def length(self, axis: ir.Axis) -> int | None:
        """A number that the axis' length never exceeds, if there is one."""
        length = _add(self.of(axis.stop).high, self.of(axis.start).low, -1)
        return max(length, 0) if isinstance(length, int) else None

    def _derive(self, value: ir.Value) -> Interval:
        match value:
            case ir.Constant(value=number):
                return Interval(int(number), int(number))
            case ir.Size(symbol=name):
                return Interval(symbol(name), symbol(name))
            case ir.Index(axis=axis):
                return Interval(self.of(axis.start).low, _add(self.of(axis.stop).high, -1))
            case ir.Apply(name="negative", operands=(x,)):
                return _combine("subtract", Interval(0, 0), self.of(x))
            case ir.Apply(name=name, operands=(a, b)):
                return _combine(name, self.of(a), self.of(b), self._given.get(value, 0))
        return Interval()

    def multiple(self, index: ir.Value) -> int:
        """A number that divides the index."""
        match index:
            case ir.Constant(value=number):
                return int(number)
            case ir.Apply(name="add", operands=(a, b)):
                return math.gcd(self.multiple(a), self.multiple(b))
            case ir.Apply(name="multiply", operands=(a, b)):
                return self.multiple(a) * self.multiple(b)
        return 1


def _combine(name: str, a: Interval, b: Interval, given: Dim = 0) -> Interval:
    """`given` is known not to be negative."""
    match name:
        case "add":
            return _unless_it_wraps(_add(a.low, b.low), _add(a.high, b.high))
        case "subtract":
            return _unless_it_wraps(_add(a.low, b.high, -1), _add(a.high, b.low, -1))
        case "multiply" if _is_exact(a, b) or (_at_most(0, a.low) and _at_most(0, b.low)):
            return _unless_it_wraps(_multiply(a.low, b.low), _multiply(a.high, b.high))
        case "floor_divide" if isinstance(b.low, int) and b.low == b.high and b.low > 0:
            return Interval(*(None if end is None else end // b.low for end in a))
        case "remainder" if _at_most(1, b.low):
            return Interval(0, _add(b.high, -1))
        case "and" if _at_most(0, b.low):
            return Interval(0, b.high)
        case "or" | "xor" if _at_most(0, a.low) and _at_most(0, b.low):
            if isinstance(a.high, int) and isinstance(b.high, int):
                return Interval(0, (1 << (a.high | b.high).bit_length()) - 1)
        case "minimum":
            # Either upper bound holds. A number is the more useful, as it can size a tile.
            high = b.high if a.high is None or isinstance(b.high, int) else a.high
            is_lower = _at_most(a.low, b.low) or _at_most(_add(a.low, given), b.low)
            low = a.low if is_lower else b.low if _at_most(b.low, a.low) else None
            return Interval(low, a.high if _at_most(a.high, high) else high)
        case "maximum":
            high = b.high if _at_most(a.high, b.high) else None
            return Interval(a.low if b.low is None else b.low, high)
    return Interval()


def _is_exact(*intervals: Interval) -> bool:
    return all(low == high for low, high in intervals)


def _unless_it_wraps(*ends: Dim | None) -> Interval:
    """A result that can overflow at one end comes back in at the other."""
    return Interval(*ends) if all(map(_fits, ends)) else Interval()


def _fits(end: Dim | None) -> bool:
    if isinstance(end, Expr):
        # Sizes count things in memory, so modest multiples of them are far from overflowing.
        return is_tame(end) and all(abs(term.coefficient) < 1 << 32 for term in end.terms)
    return end is not None and ir.INDEX.min <= end <= ir.INDEX.max


def _at_most(a: Dim | None, b: Dim | None) -> bool:
    return a is not None and b is not None and is_nonnegative(b - a)


def _add(a: Dim | None, b: Dim | None, sign: int = 1) -> Dim | None:
    return None if a is None or b is None else a + sign * b


def _multiply(a: Dim | None, b: Dim | None) -> Dim | None:
    return None if a is None or b is None else a * b
