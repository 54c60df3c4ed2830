"""Under BF16, the results of linear layers that a backward pass needs are kept as BF16."""

from collections import Counter
from collections.abc import Sequence

from tilework.compiler.context import Context
from tilework.compiler.groups import estimated_bytes
from tilework.compiler.simplify import Operands, rewrite
from tilework.dtypes import DType
from tilework.ir import Graph, GraphBuilder, Node, OperationIr
from tilework.ops.library.matmul import converted_in_passing, rounds_factors

_VIEWS = "reshape", "slice", "permute_dims", "swap_dims"
_LEAST_BYTES = 1 << 18


def narrow_saved_results(graph: Graph, context: Context) -> Graph:
    """Both passes read the rounded values, so the gradient is that of what was computed."""
    if not rounds_factors(context.target, context.precision):
        return graph
    chosen = _products(graph) & _read_by_backward_pass(graph)

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        results = builder.copy(op, operands)
        if op.results[0].id not in chosen:
            return results
        return [converted_in_passing(results[0].astype(DType.BF16), DType.FP32)]

    return rewrite(graph, rule) if chosen else graph


def _products(graph: Graph) -> set[int]:
    """Large results of `linear`, and of what adds a bias to one."""
    uses = Counter(x.id for op in graph.operations for x in op.inputs())
    linears: set[int] = set()
    found: set[int] = set()
    for op in graph.operations:
        if op.name == "linear":
            linears.add(op.results[0].id)
        inputs = [x for x in op.inputs() if x.id in linears and uses[x.id] == 1]
        is_bias = op.name == "add" and inputs and any(len(x.shape) == 1 for x in op.inputs())
        if (op.name == "linear" or is_bias) and op.results[0].dtype is DType.FP32:
            found.update(x.id for x in op.results if estimated_bytes(x) >= _LEAST_BYTES)
    return found


def _read_by_backward_pass(graph: Graph) -> set[int]:
    """What is made before any linear layer's gradient, and read after, perhaps through views."""
    operations = graph.operations
    turn = next((i for i, op in enumerate(operations) if op.name == "linear_backward"), 0)
    late = {x.id for op in operations[turn:] for x in op.inputs()}
    for op in reversed(operations[:turn]):
        if op.name in _VIEWS and op.results[0].id in late:
            late.add(op.inputs()[0].id)
    return late & {x.id for op in operations[:turn] for x in op.results}
