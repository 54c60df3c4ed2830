"""Checks on sizes and attributes that come from a file, which no builder has vouched for."""

import math
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from tilework.errors import FormatError
from tilework.ir.dims import Dim, Expr, Quotient, evaluate, symbol, symbols
from tilework.ir.operation import OperationIr
from tilework.ir.table import definition
from tilework.ir.values import TensorType

# With eight bytes for an element, every offset still fits in 64 bits.
MOST_ELEMENTS = 1 << 59
MOST_DIMENSIONS = 64
# Bounds the work of multiplying sizes out.
_MOST_TERMS = 4096


def check_sizes(tensor: TensorType) -> None:
    terms = math.prod(len(size.terms) for size in tensor.shape if isinstance(size, Expr))
    if len(tensor.shape) > MOST_DIMENSIONS or terms > _MOST_TERMS:
        raise FormatError(f"A tensor's shape of {len(tensor.shape)} sizes is too intricate.")
    if math.prod(map(_magnitude, tensor.shape)) > MOST_ELEMENTS:
        raise FormatError(f"No memory could hold {tensor}.")
    for size in tensor.shape:
        # Sizes are compared in their canonical form, which arithmetic on the symbols gives.
        if evaluate(size, {name: symbol(name) for name in symbols(size)}) != size:
            raise FormatError("A symbolic size is not in its canonical form.")


def _magnitude(size: Dim | str | Quotient) -> int:
    """At least 1, and at least the size's absolute value where every symbol is 1."""
    match size:
        case Expr(terms):
            return sum(abs(x.coefficient) * math.prod(map(_magnitude, x.factors)) for x in terms)
        case int():
            return max(abs(size), 1)
    return 1


def check_attributes(op: OperationIr) -> None:
    """Each must have the type that the operation's rule declares for it."""
    declared = _declared_types(op.name)
    for name, value in op.attributes.items():
        if name in declared and not _conforms(value, declared[name]):
            raise FormatError(f"{op.name} cannot have {name}={value!r}.")


@cache
def _declared_types(name: str) -> dict[str, Any]:
    row = definition(name)
    return {key: hint for key, hint in get_type_hints(row.rule).items() if key in row.attributes}


def _conforms(value: Any, hint: Any) -> bool:
    parts = get_args(hint)
    if get_origin(hint) in (Union, UnionType):
        return any(_conforms(value, part) for part in parts)
    if get_origin(hint) is tuple:
        if not isinstance(value, tuple):
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_conforms, value, parts))
    if hint is bool:
        return isinstance(value, int) and value in (0, 1)
    if hint in (int, float):
        return isinstance(value, int | Expr | hint)
    return not isinstance(hint, type) or hint is Any or isinstance(value, hint)
