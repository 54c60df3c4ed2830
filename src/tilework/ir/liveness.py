"""The pass that finds where each tensor dies, so that its buffer can be used again."""

from collections.abc import Collection

import msgspec

from tilework.ir.graph import Graph
from tilework.ir.operation import Drop, OperationIr
from tilework.ir.values import Operand, TensorIr, TensorStatus


def assign_statuses(graph: Graph, owned: Collection[int] = ()) -> Graph:
    """Mark each last use `READ_WRITE`, and `Drop` the tensors that have no use.

    Outputs outlive the graph. So do inputs, unless donated or at a position listed in `owned`.
    """
    given_up = {*owned, *(source for source, _ in graph.donations)}
    needed = {x.id for x in graph.outputs}
    needed.update(x.id for position, x in enumerate(graph.inputs) if position not in given_up)

    def mark(x: Operand) -> Operand:
        if not isinstance(x, TensorIr):
            return x
        status = TensorStatus.READ_ONLY if x.id in needed else TensorStatus.READ_WRITE
        needed.add(x.id)
        return x.with_status(status)

    # Walking backwards, the first sight of a tensor is its last use.
    backwards: list[OperationIr] = []
    for op in reversed(graph.operations):
        if not isinstance(op, Drop):
            backwards += [Drop.of(x) for x in reversed(op.results) if x.id not in needed]
            backwards.append(op.replace([mark(x) for x in reversed(op.operands)][::-1]))
    backwards += [Drop.of(x) for x in reversed(graph.inputs) if x.id not in needed]
    return msgspec.structs.replace(graph, operations=tuple(reversed(backwards)))
