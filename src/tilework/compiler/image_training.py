"""The passes for a graph that trains convolutions."""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from tilework.compiler.context import Context
from tilework.compiler.layout import carry_channels_last
from tilework.compiler.simplify import Operands, decompose, rewrite
from tilework.dtypes import DType
from tilework.ir import Graph, GraphBuilder, Node, OperationIr, TensorIr, is_nonnegative
from tilework.ops.library.windows import cropped

_BACKWARD = {f"{kind}{rank}d_backward" for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)}
_POOLS = [f"max_pool{rank}d_backward" for rank in (1, 2, 3)]
# The passes see through these only in their parts.
_OPENED = {*_BACKWARD, "moments", "batch_norm", "batch_norm_backward"}


def arrange_images(graph: Graph, context: Context, is_trained: bool = False) -> Graph:
    """Images get their channels last, if it `is_trained` or holds a convolution's gradient."""
    if not is_trained and _BACKWARD.isdisjoint(op.name for op in graph.operations):
        return graph
    graph = carry_channels_last(decompose(graph, context, _OPENED), set(), is_training=True)
    for names in (["conv_transpose_last"], ["conv_last", "filter_gradient_last", *_POOLS]):
        graph = decompose(graph, context, names)
    return _choose_early(_place_copies(graph))


def _choose_early(graph: Graph) -> Graph:
    """A max pool's winners are found in the forward pass, while its image is still in the cache."""
    places: dict[int, int] = {}
    for place, op in enumerate(graph.operations):
        is_early = op.name in ("window_choice", "reshape", "surround_view")
        own = places.get(op.inputs()[0].id, place) if is_early else place
        places |= {x.id: own for x in op.results}
    ordered = sorted(graph.operations, key=lambda op: places[op.results[0].id])
    return replace(graph, operations=(*ordered,))


def _place_copies(graph: Graph) -> Graph:
    """Each padded copy is made once, by a launch inside which the formula of its image can run.

    A filter's gradient reads those that the convolutions on either side of it have made.
    """
    made: dict[object, Sequence[Node]] = {}
    narrowed: dict[TensorIr, Node] = {}

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        nodes = [x for x in operands if isinstance(x, Node)]
        if op.name == "window_products" and nodes[0].dtype is DType.BF16:
            return builder.copy(op, [nodes[0], narrowed.get(nodes[1].tensor, nodes[1])])
        if op.name not in ("surround", "arrange"):
            return builder.copy(op, operands)
        (x,), result = nodes, op.results[0].type
        if (key := (x.tensor, result, op.attributes)) not in made:
            made[key] = builder.custom(f"{op.name}_copy", [x], [result], op.attributes)
            widths = op.attributes.get("widths", ())
            if widths and result.dtype is DType.BF16 and all(map(is_nonnegative, chain(*widths))):
                narrowed[x.tensor] = cropped(made[key][0], x.shape, tuple(a for a, _ in widths))
        return made[key]

    return rewrite(graph, rule)
