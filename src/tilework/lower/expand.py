"""Rewrites, for any emitter, the operations that hardware lacks or defines otherwise.

An emitter is left with arithmetic, comparisons, bit operations, `where`, `branch`, `fma`,
`convert`, `bitcast`, lane moves, and C's `quotient`, `shl` and `shr`, whose operands are in range.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilework.dtypes import DType
from tilework.lower import maths
from tilework.lower.casts import expand_cast
from tilework.lower.expressions import (
    Expr,
    Operation,
    apply,
    bitcast,
    branch,
    constant,
    convert,
    differ,
    equal,
    known,
    minimum,
    operation,
    shuffle,
    unsigned,
    where,
)
from tilework.lower.loops import Builder, Statement


def expand(node: Operation, natives: Mapping[str, Callable[..., Expr | None]]) -> Expr | None:
    """What `node` is made of, or `None` if it is primitive."""
    name, operands = node.name, node.operands
    if name in natives and (native := natives[name](*operands)) is not None:
        return native
    if name in maths.FUNCTIONS and node.dtype.is_float:
        return maths.FUNCTIONS[name](*operands)
    match name, operands:
        case "cast", (x,):
            return expand_cast(x, node.dtype, natives)
        case "lookup", (codes,):
            return _lookup(codes, node.attribute, node.dtype, "lookup_nibbles" in natives)
        case "lookup_nibbles", (table, codes):
            return _choose([shuffle(table, [i]) for i in range(16)], codes, 8)
        case "floor_divide" | "remainder", (a, b):
            return _divide(a, b)[name == "remainder"]
        case "pow", (base, exponent):
            return _power(base, exponent)
        case "shift_left" | "shift_right", (a, b):
            return _shift(a, b, name == "shift_left")
        case "minimum" | "maximum", (a, b):
            return _extreme(a, b, name == "minimum")
        case "abs", (x,) if not x.dtype.is_float:
            return where(x < 0, -x, x)
        case "negative", (x,) if not x.dtype.is_float:
            return apply("subtract", 0, x)
        case "not", (x,):
            return x ^ (-1 if x.dtype.is_signed else x.dtype.max)
    return None


def branch_statements(node: Operation, is_taken: Expr) -> tuple[list[Statement], Expr]:
    """The statements for a `branch`, given whether any lane takes it, and their result."""
    code, (condition, otherwise) = Builder(), node.operands
    result = code.register(otherwise, node.lanes)
    with code.when(is_taken):
        code.set(result, where(condition, node.attribute, otherwise))
    return code.body, code.get(result)


def _lookup(codes: Expr, table: Sequence[float], dtype: DType, shuffles: bool = False) -> Expr:
    if dtype.is_float and len(table) == 16 and all(entry in range(-128, 128) for entry in table):
        codes = where(bitcast(codes, unsigned(codes.dtype)) < 16, codes, 0)
        if shuffles and codes.lanes in (16, 64):
            entries = constant(tuple(map(int, table)), DType.INT8)
            found = operation("lookup_nibbles", DType.UINT8, entries, convert(codes, DType.UINT8))
            return convert(bitcast(found, DType.INT8), dtype)
        # Four bytes to a word make it four choices and a shift, rather than sixteen choices.
        words = np.array(table, np.int8).view("<i4").tolist()
        word = _lookup(codes >> 2, words, codes.dtype)
        return convert(apply("shl", word, 24 - (codes & 3) * 8) >> 24, dtype)
    result: Expr = constant(table[0], dtype)
    for code, entry in enumerate(table[1:], 1):
        result = operation("where", dtype, equal(codes, code), constant(entry, dtype), result)
    return result


def _choose(entries: list[Expr], codes: Expr, bit: int) -> Expr:
    if not bit:
        return entries[0]
    low, high = (_choose(half, codes, bit // 2) for half in (entries[:bit], entries[bit:]))
    return where(equal(codes & bit, 0), low, high)


def _divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient rounded down and the remainder, or zeros if `b` is zero."""
    number = known(b)
    if number is not None and number > 0 and number & number - 1 == 0:
        return a >> number.bit_length() - 1, a & number - 1
    # Hardware traps on a zero divisor, and on the lowest integer over -1.
    is_special = equal(b, 0) | equal(b, -1) if a.dtype.is_signed else equal(b, 0)
    is_safe = number not in (None, 0, -1)
    divisor = b if is_safe else where(is_special, constant(1, b.dtype), b)
    quotient = apply("quotient", a, divisor)
    rest = a - quotient * divisor
    overshot = differ(rest, 0) & ((rest ^ divisor) < 0)
    quotient = quotient - convert(overshot, a.dtype)
    rest = where(overshot, rest + divisor, rest)
    return quotient if is_safe else where(is_special, a * b, quotient), rest


def _power(base: Expr, exponent: Expr) -> Expr:
    """By squaring. A negative power of anything but 1 or -1 truncates to zero."""

    def from_bit(first: int, result: Expr, square: Expr) -> Expr:
        end = {0: 4, 4: 8}.get(first, base.dtype.bits)
        for bit in range(first, end):
            result = where(equal(exponent >> bit & 1, 0), result, result * square)
            square = square * square
        if end == base.dtype.bits:
            return result
        return branch(differ(exponent >> end, 0), from_bit(end, result, square), result)

    return from_bit(0, convert((exponent >= 0) | equal(abs(base), 1), base.dtype), base)


def _shift(a: Expr, count: Expr, is_left: bool) -> Expr:
    """A count outside the type's width shifts every bit out."""
    name, last = "shl" if is_left else "shr", a.dtype.bits - 1
    if known(count) is not None and 0 <= known(count) <= last:
        return apply(name, a, count)
    wide = bitcast(count, unsigned(a.dtype))
    shifted = apply(name, a, bitcast(minimum(wide, last), a.dtype))
    return shifted if a.dtype.is_signed and not is_left else where(wide > last, 0, shifted)


def _extreme(a: Expr, b: Expr, is_minimum: bool) -> Expr:
    """NaN wins over any number."""
    if a.dtype is DType.BOOL:
        return a & b if is_minimum else a | b
    if a.dtype.is_float and known(b) is not None and not math.isnan(known(b)):
        # A strict comparison is one instruction, but would give the other one of two zeros.
        if known(b) != 0:
            return where(b < a if is_minimum else b > a, b, a)
        return where(a >= b if is_minimum else a <= b, b, a)
    chosen = where(a < b if is_minimum else a > b, a, b)
    return where(equal(a, a), chosen, a) if a.dtype.is_float else chosen
