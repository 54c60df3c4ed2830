"""Carries images across a network with their channels last, as fixed convolutions take them.

Each such convolution gives its result as a permutation of a channels-last tensor. An operation on
that runs on the tensor behind it and is permuted in turn, so only a network's ends transpose.
"""

from collections.abc import Sequence
from typing import Any

from tilework.compiler.folding import CONVOLUTIONS, constant_ids
from tilework.compiler.simplify import Operands, rewrite
from tilework.ir import OPERATIONS, Graph, GraphBuilder, Node, OperationIr, TensorType
from tilework.ops.library.channels_last import is_served

# These work on any axes. Their attributes name axes, or have an entry for each.
_ANY_AXES = frozenset(
    {"concat", "pad", "slice", "flip", "broadcast_to"}
    | {"softmax", "log_softmax", "sum", "mean", "max", "min"}
)
_PER_AXIS = "shape", "starts", "steps", "before", "after"
# What each attribute of a pooling or a resampling says for an axis that it leaves alone.
_NEUTRAL = {"window": 1, "stride": 1, "dilation": 1, "padding": (0, 0), "scale": 1.0}
_WINDOWED = frozenset(
    {"interpolate"}
    | {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2)}
)


def carry_channels_last(graph: Graph, argument_count: int) -> Graph:
    constants = constant_ids(graph, argument_count)
    fixed = {
        op
        for op in graph.operations
        if op.name in CONVOLUTIONS and op.inputs()[1].id in constants and is_served(op)
    }
    # The tensors that flow into such a convolution.
    wanted: set[int] = set()
    for op in reversed(graph.operations):
        if op in fixed or (op.results[0].id in wanted and _carries(op)):
            wanted.update(x.id for x in op.inputs())
    # By the id of a permutation, the channels-last tensor behind it.
    behind: dict[int, Node] = {}

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        nodes, result = [x for x in operands if isinstance(x, Node)], op.results[0]
        ranks = [x.ndim for x in nodes if x.tensor.id in behind]
        rank = max(ranks, default=len(result.shape))
        order, back = (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))

        def moved(x: Node) -> Node:
            if x.tensor.id in behind and x.ndim == rank:
                return behind[x.tensor.id]
            shape = (*[1] * (rank - x.ndim), *x.shape)
            if set(shape[2:]) == {1}:
                return x.reshape(_at(shape, order))
            return x.reshape(shape).permute_dims(order)

        if op in fixed:
            settings = {**op.attributes, "is_permuted": not ranks}
            last = TensorType(_at(result.shape, order), result.dtype)
            (y,) = builder.custom("fixed_conv", [moved(nodes[0]), nodes[1]], [last], settings)
        elif op.name == "permute_dims" and result.id in wanted and op.attribute("axes") == back:
            y = nodes[0]
        elif not ranks or not _carries(op) or len(result.shape) > rank:
            return builder.copy(op, operands)
        elif op.name in _WINDOWED:
            y = _windowed(op, moved(nodes[0]))
        else:
            images = (moved(x) if isinstance(x, Node) and x.ndim else x for x in operands)
            y = builder.apply(op.name, *images, **_moved_attributes(op, order))
        image = y.permute_dims(back)
        behind[image.tensor.id] = y
        return [image.reshape(result.shape)]

    return rewrite(graph, rule)


def _carries(op: OperationIr) -> bool:
    if op.name in _WINDOWED:
        return len(op.results[0].shape) < 5
    return op.name in _ANY_AXES or (op.name in OPERATIONS and OPERATIONS[op.name].elementwise)


def _at(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _moved_attributes(op: OperationIr, order: tuple[int, ...]) -> dict[str, Any]:
    attributes = dict(op.attributes)
    for name, value in op.attributes.items():
        if name in _PER_AXIS:
            attributes[name] = _at(value, order)
        elif name == "axis":
            attributes[name] = order.index(value)
        elif name == "axes":
            attributes[name] = tuple(map(order.index, value))
        elif name == "keepdims":
            attributes[name] = True
    return attributes


def _windowed(op: OperationIr, x: Node) -> Node:
    """The same operation on an image of one channel, whose last axis holds the real ones."""
    attributes, space = dict(op.attributes), tuple(range(1, x.ndim - 1))
    if op.name.startswith("adaptive") and set(attributes["size"]) == {1}:
        return x.apply("mean", x, axes=space, keepdims=True)
    for name, neutral in {**_NEUTRAL, "size": x.shape[-1]}.items():
        if attributes.get(name) is not None:
            attributes[name] = (*attributes[name], neutral)
    name = op.name.replace(f"{len(space)}d", f"{len(space) + 1}d")
    y = x.apply(name, x.reshape(x.shape[0], 1, *x.shape[1:]), **attributes)
    return y.reshape(y.shape[0], *y.shape[2:])
