"""The passes for a graph that holds the gradient of a convolution."""

from collections.abc import Sequence

from tilework.compiler.context import Context
from tilework.compiler.layout import carry_channels_last
from tilework.compiler.simplify import Operands, decompose, rewrite
from tilework.ir import Graph, GraphBuilder, Node, OperationIr, is_nonnegative
from tilework.ops.library.windows import cropped

_BACKWARD = {f"{kind}{rank}d_backward" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}
# The passes see through these only in their parts.
_OPENED = {*_BACKWARD, "moments", "batch_norm", "batch_norm_backward"}


def arrange_images(graph: Graph, context: Context) -> Graph:
    """Its images get their channels last. Any other graph stays as it is."""
    if _BACKWARD.isdisjoint(op.name for op in graph.operations):
        return graph
    graph = carry_channels_last(decompose(graph, context, _OPENED), set(), is_training=True)
    for names in (["conv_transpose_last"], ["conv_last", "filter_gradient_last"]):
        graph = decompose(graph, context, names)
    return _share_padded_copies(graph)


def _share_padded_copies(graph: Graph) -> Graph:
    """A filter's gradient reads the copies that the convolutions on either side of it have made."""
    made: dict[object, Sequence[Node]] = {}
    interiors: dict[object, Node] = {}

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        nodes = [x for x in operands if isinstance(x, Node)]
        if op.name == "window_products":
            x, gradient = nodes
            return builder.copy(op, [x, interiors.get((gradient.tensor, x.dtype), gradient)])
        if op.name != "surround":
            return builder.copy(op, operands)
        (x,), dtype, widths = nodes, op.results[0].dtype, op.attribute("widths")
        if (key := (x.tensor, dtype, op.attributes)) not in made:
            made[key] = builder.custom("surround_copy", [x], [op.results[0].type], op.attributes)
            if all(is_nonnegative(width) for pair in widths for width in pair):
                starts = tuple(before for before, _ in widths)
                interiors[x.tensor, dtype] = cropped(made[key][0], x.shape, starts)
        return made[key]

    return rewrite(graph, rule)
