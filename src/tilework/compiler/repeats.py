"""Finds the formulas that cost less to compute in each of their readers than to store.

Such a formula takes a few cheap steps from one tensor that is in memory anyway, as a normalized and
rectified image does from the raw one. Reading that moves no more bytes than reading a copy would.
"""

from collections import Counter
from typing import NamedTuple

from tilework.compiler.context import Context
from tilework.dtypes import DType
from tilework.ir import Graph, TensorIr, element_count, estimated, plain_dtype
from tilework.ops import Element

_CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "maximum", "minimum", "clip", "relu", "cast"}
    | {"where", "less", "less_equal", "greater", "greater_equal", "logical_and"}
)
_MOST_STEPS = 10
# A smaller tensor stays in a core's own cache.
_FEWEST_ELEMENTS = 1 << 16


class _Formula(NamedTuple):
    # The stored tensors behind it that are about as large as it is.
    sources: frozenset[TensorIr] = frozenset()
    steps: frozenset[int] = frozenset()


def cheap_to_repeat(graph: Graph, context: Context) -> set[int]:
    """The ids of their results."""
    readers = Counter(id for op in graph.operations for id in {x.id for x in op.inputs()})
    formulas: dict[int, _Formula] = {}
    found: set[int] = set()
    for op in graph.operations:
        implementation, result = context.implementation(op), op.results[0]
        is_free = isinstance(implementation, Element) and implementation.is_free
        if not (is_free or op.name in _CHEAP) or (count := _count(result)) < _FEWEST_ELEMENTS:
            continue
        large = [x for x in op.inputs() if 2 * _count(x) > count]
        if not all(x.id in formulas or readers[x.id] > 1 for x in large):
            continue
        parts = [formulas.get(x.id, _Formula(frozenset([x]))) for x in large]
        sources = frozenset[TensorIr]().union(*(part.sources for part in parts))
        steps = frozenset(() if is_free else [result.id]).union(*(part.steps for part in parts))
        if len(sources) <= 1 and len(steps) <= _MOST_STEPS:
            formulas[result.id] = _Formula(sources, steps)
            bits = plain_dtype(result.dtype).bits
            if all(isinstance(x.dtype, DType) and x.dtype.bits <= bits for x in sources):
                found |= steps
    return found


def _count(x: TensorIr) -> int:
    return estimated(element_count(x.shape))
