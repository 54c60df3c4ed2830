"""Decides which updates can be made in place, and gives the others a copy to work on."""

from collections.abc import Sequence

from tilework.compiler.context import Context
from tilework.compiler.simplify import Operands, rewrite
from tilework.ir import Graph, GraphBuilder, Node, OperationIr, plain_dtype
from tilework.ops import Kernel


def copy_before_updates(graph: Graph, context: Context) -> Graph:
    """A kernel that `may_copy` keeps its input if that ends there and is the graph's to use."""
    inputs, needed = {x.id for x in graph.inputs}, {x.id for x in graph.outputs}
    # By id, the donated input in whose buffer a tensor is to be.
    homes = {
        graph.outputs[target].id: graph.inputs[source].id for source, target in graph.donations
    }
    copies: dict[int, int] = {}
    for op in reversed(graph.operations):
        kernel, ids = context.implementation(op), [x.id for x in op.inputs()]
        if isinstance(kernel, Kernel) and kernel.updates is not None:
            old, new = ids[kernel.updates], op.results[0].id
            is_shared = (
                old in needed or ids.count(old) > 1 or (old in inputs and homes.get(new) != old)
            )
            if kernel.may_copy and (is_shared or plain_dtype(op.results[0].dtype).is_packed):
                copies[new] = kernel.updates
            elif new in homes:
                homes[old] = homes[new]
        needed.update(ids)

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if op.results[0].id not in copies:
            return builder.copy(op, operands)
        nodes, position = [x for x in operands if isinstance(x, Node)], copies[op.results[0].id]
        old, dtype = nodes[position], plain_dtype(op.results[0].dtype)
        if not dtype.is_packed:
            # As a formula, the copy fuses with whatever made the tensor.
            nodes[position] = builder.apply("reshape", old, shape=old.shape)
            return builder.copy(op, nodes)
        # Elements that share a byte cannot be written one by one, so the copy is a wider one.
        wide = [x.astype(dtype.compute) if x.dtype is dtype else x for x in nodes]
        return [builder.apply(op.name, *wide, **op.attributes).astype(dtype)]

    return rewrite(graph, rule) if copies else graph
