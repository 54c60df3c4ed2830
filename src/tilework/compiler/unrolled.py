"""Lets the turns of an unrolled loop share their kernels.

They differ only in which step of a sequence they read, as in `x[:, t]`, so `t` becomes a scalar.
"""

from collections import defaultdict
from collections.abc import Sequence

from tilework.compiler.simplify import Operands, rewrite
from tilework.dtypes import DType
from tilework.ir import Graph, GraphBuilder, Node, OperationIr, Scalar, as_scalar

_FEWEST_TURNS = 12


def lift_turns(graph: Graph) -> tuple[Graph, list[Scalar]]:
    """The result takes these numbers as further inputs."""
    loops = defaultdict[object, list[OperationIr]](list)
    for op in graph.operations:
        if (axis := _sequence_axis(op)) is not None:
            loops[op.inputs()[0].id, axis].append(op)
    chosen = {op.results[0].id for ops in loops.values() if len(ops) >= _FEWEST_TURNS for op in ops}
    turns: list[Scalar] = []

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if op.results[0].id not in chosen:
            return builder.copy(op, operands)
        axis = _sequence_axis(op)
        turns.append(as_scalar(op.attribute("starts")[axis]))
        nodes = [operands[0], builder.input((), DType.INT32)]
        return builder.custom("slice_at", nodes, [op.results[0].type], {"axis": axis})

    return rewrite(graph, rule) if chosen else graph, turns


def _sequence_axis(op: OperationIr) -> int | None:
    """The axis of which a slice takes one place, if it takes all of the others."""
    if op.name != "slice" or set(op.attribute("steps")) != {1}:
        return None
    whole, part = op.inputs()[0], op.results[0]
    cut = [axis for axis, size in enumerate(part.shape) if size != whole.shape[axis]]
    is_plain = isinstance(whole.dtype, DType) and not whole.dtype.is_packed
    if len(cut) != 1 or part.shape[cut[0]] != 1 or not is_plain:
        return None
    start = op.attribute("starts")[cut[0]]
    return cut[0] if isinstance(start, int) and start <= DType.INT32.max else None
