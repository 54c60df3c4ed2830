"""The passes for a trained network, whose weights and numbers are known when it is compiled."""

from collections.abc import Sequence

from msgspec.structs import replace

from tilework.compiler.context import Context
from tilework.compiler.folding import (
    CONVOLUTIONS,
    constant_ids,
    fix_products,
    fold_into_convolutions,
    split_setup,
)
from tilework.compiler.image_training import arrange_images
from tilework.compiler.layout import carry_channels_last
from tilework.compiler.simplify import Operands, decompose, rewrite, simplify
from tilework.dtypes import Quantized
from tilework.ir import Graph, GraphBuilder, Node, OperationIr, TensorIr, plain_dtype
from tilework.ops import Element, Kernel, Precision

# The passes see through these only in their parts.
_OPENED = "batch_norm", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"


def specialize(
    graph: Graph, argument_count: int, context: Context, folds: bool
) -> tuple[Graph, Graph, Graph]:
    """Graphs from the weights to constants and to gains, and the one that runs on each call."""
    count = len(graph.outputs)
    graph = arrange_images(graph, context, _is_trained(graph, argument_count))
    graph = decompose(graph, context, _OPENED)
    graph = fold_into_convolutions(graph, argument_count) if folds else graph
    graph = carry_channels_last(graph, constant_ids(graph, argument_count))
    graph = _merge_permutations(simplify(fix_products(graph, argument_count), context))
    if context.precision is not Precision.ACCURACY:
        graph = _store_narrowed_only(graph, context)
    setup, main = split_setup(
        replace(graph, outputs=graph.outputs[:count]), argument_count, context
    )
    return setup, replace(setup, outputs=graph.outputs[count:]), main


def _is_trained(graph: Graph, argument_count: int) -> bool:
    """Whether most filters change between calls, as in a forward pass whose gradient is apart."""
    filters = [op.inputs()[1].id for op in graph.operations if op.name in CONVOLUTIONS]
    constants = constant_ids(graph, argument_count) if filters else set()
    return 2 * sum(id in constants for id in filters) < len(filters)


def _merge_permutations(graph: Graph) -> Graph:
    sources: dict[int, tuple[Node, Sequence[int]]] = {}

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if op.name != "permute_dims" or not isinstance(x := operands[0], Node):
            return builder.copy(op, operands)
        source, earlier = sources.get(x.tensor.id, (x, range(x.ndim)))
        axes = [earlier[axis] for axis in op.attribute("axes")]
        if axes == sorted(axes):
            return [source]
        result = source.permute_dims(axes)
        sources[result.tensor.id] = source, axes
        return [result]

    return rewrite(graph, rule)


def _store_narrowed_only(graph: Graph, context: Context) -> Graph:
    """Once an activation is narrowed for a product, a residual connection reads that copy too.

    Narrowing is then an epilogue, and the wide tensor never reaches memory. Only images are
    treated so, and no norm's result, as transformers' activations have outliers.
    """
    factors: set[int] = set()
    formulas: set[int] = set()
    for op in graph.operations:
        match context.implementation(op):
            case Kernel(weights=weights):
                factors.update(op.inputs()[position].id for position in weights.values())
            case Element(is_free=False) if len(op.results[0].shape) > 3:
                formulas.add(op.results[0].id)
    narrowed: dict[int, Node] = {}

    def widened(x: TensorIr) -> Node:
        copy, dtype = narrowed[x.id], plain_dtype(x.dtype)
        if isinstance(copy.dtype, Quantized):
            copy = copy.apply("dequantize", copy)
        return copy.astype(dtype)

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if op.name == "add":
            operands = [
                widened(x) if isinstance(x, TensorIr) and x.id in narrowed else node
                for x, node in zip(op.operands, operands, strict=True)
            ]
        results = builder.copy(op, operands)
        if op.name in ("cast", "encode") and op.results[0].id in factors:
            narrowed.update((x.id, results[0]) for x in op.inputs() if x.id in formulas)
        return results

    return rewrite(graph, rule)
