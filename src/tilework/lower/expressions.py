"""The loop IR's pure values: scalars and vectors.

Index arithmetic is simplified as it is built. That is how lowering learns whether a vector access
is a broadcast, a contiguous load or a gather, whatever views and layouts its address went through.
"""

import math
import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from tilework.dtypes import DType
from tilework.tile.ir import COMPARISONS, INDEX
from tilework.tile.operators import Operators

Operand: TypeAlias = "Expr | float"


@dataclass(eq=False, repr=False)
class Expr(Operators):
    """A narrow type is held as its bits. A scalar operand is broadcast to the others' lanes."""

    dtype: DType
    lanes: int
    operands: tuple["Expr", ...]
    # For an index, a number that divides it. Zero is divided by everything.
    multiple: int = field(default=1, kw_only=True)

    def apply(self, name: str, *operands: Operand) -> "Expr":
        return apply(name, *operands)


@dataclass(eq=False, repr=False)
class Constant(Expr):
    value: Any


@dataclass(eq=False, repr=False)
class Variable(Expr):
    """An argument, a loop's counter or the result of a statement."""

    name: str = ""


@dataclass(eq=False, repr=False)
class Ramp(Expr):
    """Its operand plus `stride` times the lane's number."""

    stride: int

    @property
    def steps(self) -> tuple[int, ...]:
        return tuple(self.stride * lane for lane in range(self.lanes))


@dataclass(eq=False, repr=False)
class Operation(Expr):
    name: str
    attribute: Any = None


def constant(value: Any, dtype: DType = INDEX) -> Constant:
    """A scalar, or a vector if `value` is a tuple."""
    if isinstance(value, tuple):
        return Constant(dtype, len(value), (), value)
    return Constant(dtype, 1, (), value, multiple=abs(value) if dtype is INDEX else 1)


def lift(x: Operand, dtype: DType = INDEX) -> Expr:
    return x if isinstance(x, Expr) else constant(x, dtype)


def known(x: Expr) -> Any:
    """The value of a scalar constant, or `None`."""
    return x.value if isinstance(x, Constant) and x.lanes == 1 else None


def ramp(base: Expr, stride: int, lanes: int) -> Expr:
    return base if lanes == 1 or stride == 0 else Ramp(INDEX, lanes, (base,), stride)


def operation(name: str, dtype: DType, *operands: Expr, attribute: Any = None) -> Expr:
    return Operation(dtype, max((x.lanes for x in operands), default=1), operands, name, attribute)


def apply(name: str, *operands: Operand) -> Expr:
    """An elementwise operation on operands of one type."""
    dtype = next((x.dtype for x in operands if isinstance(x, Expr)), INDEX)
    lifted = [lift(x, dtype) for x in operands]
    if dtype is INDEX and len(lifted) == 2 and (simpler := _simplify(name, *lifted)) is not None:
        return simpler
    result = operation(name, DType.BOOL if name in COMPARISONS else dtype, *lifted)
    if dtype is INDEX and result.lanes == 1 and name in _MULTIPLES:
        result.multiple = _MULTIPLES[name](*(x.multiple for x in lifted))
    return result


def equal(a: Operand, b: Operand) -> Expr:
    return apply("equal", a, b)


def differ(a: Operand, b: Operand) -> Expr:
    return apply("not_equal", a, b)


def all_of(tests: Iterable[Expr]) -> Expr | None:
    """`None`, which always holds, if there is no test."""
    tests = list(tests)
    return reduce(operator.and_, tests) if tests else None


def minimum(a: Operand, b: Operand) -> Expr:
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return apply("maximum", a, b)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    dtype = next(x.dtype for x in (a, b) if isinstance(x, Expr))
    return operation("where", dtype, condition, lift(a, dtype), lift(b, dtype))


def branch(condition: Expr, costly: Expr, otherwise: Expr) -> Expr:
    """`where`, but `costly` is computed only if some lane takes it. So it is no operand."""
    lanes = max(x.lanes for x in (condition, costly, otherwise))
    return Operation(costly.dtype, lanes, (condition, otherwise), "branch", costly)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """`a * b + c`, rounded once where the hardware can."""
    return apply("fma", a, b, c)


def cast(x: Expr, dtype: DType) -> Expr:
    """Convert under the numerical rules."""
    if x.dtype is dtype:
        return x
    if isinstance(x, Ramp) and dtype is DType.INT32:
        return cast(x.operands[0], dtype) + constant(x.steps, dtype)
    return operation("cast", dtype, x)


def convert(x: Expr, dtype: DType) -> Expr:
    """Convert as hardware does: a float that does not fit in the integer gives anything."""
    return x if x.dtype is dtype else operation("convert", dtype, x)


def bitcast(x: Expr, dtype: DType) -> Expr:
    """The same bytes as another type, in as many lanes as they fill."""
    lanes = x.lanes * x.dtype.alignment // dtype.alignment
    return x if x.dtype is dtype else Operation(dtype, lanes, (x,), "bitcast")


def broadcast(x: Expr, lanes: int) -> Expr:
    return x if x.lanes == lanes else Operation(x.dtype, lanes, (x,), "broadcast")


def shuffle(x: Expr, lanes: Iterable[int], other: Expr | None = None) -> Expr:
    """These lanes of `x`, which `other`'s follow."""
    picked = tuple(lanes)
    return Operation(x.dtype, len(picked), (x, x if other is None else other), "shuffle", picked)


def unsigned(dtype: DType) -> DType:
    """The unsigned type that holds the bits of `dtype`."""
    return DType[f"UINT{8 * dtype.alignment}"]


def lane_pattern(x: Expr) -> tuple[Expr, tuple[int, ...]] | None:
    """An index as a scalar plus a constant for each lane, if that is what it is."""
    match x:
        case Ramp(operands=(base,)):
            return base, x.steps
        case Constant(value=tuple(steps)):
            return constant(0), steps
        case Operation(name="add", operands=(a, b)) if 1 in (a.lanes, b.lanes):
            scalar, vector = (a, b) if a.lanes == 1 else (b, a)
            pattern = lane_pattern(vector) if vector.lanes > 1 else None
            return pattern and (pattern[0] + scalar, pattern[1])
    return None


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": min,
    "maximum": max,
}
_MULTIPLES: dict[str, Callable[..., int]] = {
    "multiply": operator.mul,
    **dict.fromkeys(("add", "subtract", "remainder", "minimum", "maximum"), math.gcd),
}


def _simplify(name: str, a: Expr, b: Expr) -> Expr | None:
    if name in ("add", "multiply") and (known(a) is not None or isinstance(b, Ramp)):
        a, b = (b, a) if known(b) is None else (a, b)
    number = known(b)
    if known(a) is not None and number is not None and name in _FOLDS:
        return constant((_FOLDS[name](known(a), number) + 2**63) % 2**64 - 2**63)
    if name == "add":
        return _simplify_sum(a, b)
    if name == "subtract" and (number is not None or isinstance(a, Ramp) or isinstance(b, Ramp)):
        return a + b * -1
    if name == "xor" and isinstance(a, Ramp) and None not in (number, known(a.operands[0])):
        return constant(tuple((known(a.operands[0]) + step) ^ number for step in a.steps))
    if name == "multiply" and number is not None:
        return _simplify_product(a, number)
    if name in ("floor_divide", "remainder") and number is not None and number > 0:
        parts = _simplify_division(a, number)
        return None if parts is None else parts[name == "remainder"]
    return None


def _split(x: Expr) -> tuple[Expr, int]:
    """An index as a part that varies and a constant, which stays outermost to become an offset."""
    match x:
        case Operation(name="add", operands=(rest, Constant(value=int(number)))):
            return rest, number
    return x, 0


def _simplify_sum(a: Expr, b: Expr) -> Expr | None:
    if isinstance(a, Ramp) and isinstance(b, Ramp):
        return ramp(a.operands[0] + b.operands[0], a.stride + b.stride, a.lanes)
    if isinstance(a, Ramp) and b.lanes == 1:
        return ramp(a.operands[0] + b, a.stride, a.lanes)
    (left, first), (right, second) = _split(a), _split(b)
    if known(b) is not None:
        return a if known(b) == 0 else left + (constant(first) + b) if first else None
    return left + right + (constant(first) + second) if first or second else None


def _simplify_product(a: Expr, factor: int) -> Expr | None:
    if factor in (0, 1):
        return a if factor else constant(0)
    if isinstance(a, Ramp):
        return ramp(a.operands[0] * factor, a.stride * factor, a.lanes)
    rest, offset = _split(a)
    return rest * factor + constant(offset) * factor if offset else None


def _simplify_division(a: Expr, divisor: int) -> tuple[Expr, Expr] | None:
    """The quotient and the remainder."""
    if divisor == 1:
        return a, constant(0)
    if known(a) is not None:
        return constant(known(a) // divisor), constant(known(a) % divisor)
    if isinstance(a, Ramp):
        base = a.operands[0]
        # An aligned vector never crosses a multiple of the divisor.
        if a.stride == 1 and math.gcd(base.multiple, divisor) >= a.lanes:
            return base // divisor, ramp(base % divisor, 1, a.lanes)
        if base.multiple % divisor == 0:
            quotients, remainders = zip(*(divmod(step, divisor) for step in a.steps), strict=True)
            return base // divisor + constant(quotients), constant(remainders)
        return None
    rest, offset = _split(a)
    if rest.multiple % divisor == 0:
        quotient = operation("floor_divide", INDEX, rest, constant(divisor))
        quotient.multiple = rest.multiple // divisor
        return quotient + offset // divisor, constant(offset % divisor)
    if 0 < offset < math.gcd(rest.multiple, divisor):
        return rest // divisor, rest % divisor + offset
    return None


class _Node(Protocol):
    @property
    def operands(self) -> tuple[Self, ...]: ...


N = TypeVar("N", bound=_Node)


def postorder(roots: Iterable[N], leaves: Container[N] = ()) -> list[N]:
    """Each node after its operands, not looking behind `leaves`. Chains may be of any depth."""
    order: list[N] = []
    seen: set[N] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in leaves:
                stack += [(operand, False) for operand in reversed(node.operands)]
    return order
