"""Carries images across a network with their channels last, as the fastest kernels take them.

Each convolution that one of them serves gives its result as a permutation of a channels-last
tensor. An operation on that runs on the tensor behind it and is permuted in turn, so only a
network's ends transpose.
"""

from collections.abc import Sequence
from typing import Any

from tilework.compiler.folding import CONVOLUTIONS
from tilework.compiler.simplify import Operands, rewrite
from tilework.ir import (
    OPERATIONS,
    Graph,
    GraphBuilder,
    Node,
    OperationIr,
    TensorType,
    is_nonnegative,
)
from tilework.ops.library.channels_last import is_served, to_last
from tilework.ops.library.windows import arranged

# These work on any axes. Their attributes name axes, or have an entry for each.
_ANY_AXES = frozenset(
    {"concat", "pad", "slice", "flip", "broadcast_to"}
    | {"softmax", "log_softmax", "sum", "mean", "max", "min"}
)
_PER_AXIS = "shape", "starts", "steps", "before", "after"
_WINDOWED = frozenset(
    {"interpolate"}
    | {f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_avg") for rank in (1, 2)}
)
_WINDOWED |= {f"{name}_backward" for name in _WINDOWED}
_TRANSPOSED = "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"
# What each of their attributes says for an axis that they leave alone.
_NEUTRAL = {"window": 1, "stride": 1, "dilation": 1, "padding": (0, 0), "scale": 1.0}
# Fewer channels do not fill a vector, so they stay first until a convolution needs them.
_FEWEST_CHANNELS = 16


def carry_channels_last(graph: Graph, constants: set[int], is_training: bool = False) -> Graph:
    """Outside training, only convolutions by `constants` repay the packing of their weights."""
    return rewrite(graph, _Carrier(graph, constants, is_training).rule)


class _Carrier:
    def __init__(self, graph: Graph, constants: set[int], is_training: bool) -> None:
        self._is_training = is_training
        self._served = {
            op
            for op in graph.operations
            if op.name in (*CONVOLUTIONS, *_TRANSPOSED)
            and (is_training or op.inputs()[1].id in constants)
            and is_served(op)
        }
        # The images that flow into those.
        self._wanted: set[int] = set()
        for op in reversed(graph.operations):
            is_source = op in self._served or op.name == "filter_gradient"
            if is_source or (op.results[0].id in self._wanted and _carries(op)):
                rank = len(op.results[0].shape)
                inputs = op.inputs()[:1] if op in self._served else op.inputs()
                images = (x.id for x in inputs if len(x.shape) == rank)
                self._wanted.update(id for id in images if id not in constants)
        # By the id of a permutation, the channels-last tensor behind it.
        self._behind: dict[int, Node] = {}

    def rule(self, builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        nodes, result = [x for x in operands if isinstance(x, Node)], op.results[0]
        rank = max((x.ndim for x in nodes if self._is_carried(x)), default=0)
        if op in self._served:
            y = self._convolved(op, *nodes)
        elif op.name == "filter_gradient":
            images = [self._moved(x, x.ndim) for x in nodes]
            images = [
                y if self._is_carried(x) or x.shape[1] == 1 else arranged(y)
                for x, y in zip(nodes, images, strict=True)
            ]
            return builder.custom("filter_gradient_last", images, [result.type], op.attributes)
        elif rank and op.name == "channel_sums":
            images = [self._moved(x, rank) for x in nodes]
            return builder.custom("channel_sums_last", images, [x.type for x in op.results])
        elif rank and op.name == "reshape" and _keeps_channels(op):
            y = self._moved(nodes[0], rank).reshape(_at(result.shape, to_last(len(result.shape))))
        elif rank < len(result.shape) or not rank or not _carries(op):
            return self._unchanged(builder, op, operands)
        elif op.name in _WINDOWED:
            y = _windowed(op, *(self._moved(x, rank) for x in nodes))
        else:
            moved = (self._moved(x, rank) if isinstance(x, Node) else x for x in operands)
            y = builder.apply(op.name, *moved, **_moved_attributes(op, to_last(rank)))
        return [self._carried(y).reshape(result.shape)]

    def _convolved(self, op: OperationIr, x: Node, weight: Node) -> Node:
        shape, name = _at(op.results[0].shape, to_last(x.ndim)), "conv_last"
        settings = {**op.attributes, "is_permuted": not self._is_carried(x)}
        settings["is_constant"] = not self._is_training
        if op.name in _TRANSPOSED:
            name, settings["result"] = "conv_transpose_last", shape
            del settings["output_padding"]
        inputs, result = (self._moved(x, x.ndim), weight), TensorType(shape, op.results[0].dtype)
        return x.builder.custom(name, inputs, [result], settings)[0]

    def _unchanged(
        self, builder: GraphBuilder, op: OperationIr, operands: Operands
    ) -> Sequence[Node]:
        """An operation that sees channels first. What comes and goes is transposed only once."""
        if not _is_regrouping(op):
            operands = [
                arranged(x) if isinstance(x, Node) and self._is_carried(x) and _is_wide(x) else x
                for x in operands
            ]
        first, *others = builder.copy(op, operands)
        if op.results[0].id in self._wanted and _is_wide(first) and not _carries(op):
            last = self._moved(first, first.ndim)
            is_back = op.name == "permute_dims" and op.attribute("axes") == _to_first(first.ndim)
            first = self._carried(last if is_back else arranged(last))
        return [first, *others]

    def _is_carried(self, x: Node) -> bool:
        return x.tensor.id in self._behind

    def _carried(self, x: Node) -> Node:
        image = x.permute_dims(_to_first(x.ndim))
        self._behind[image.tensor.id] = x
        return image

    def _moved(self, x: Node, rank: int) -> Node:
        """`x`, as it broadcasts against an image of that rank whose channels are last."""
        if self._is_carried(x) and x.ndim == rank:
            return self._behind[x.tensor.id]
        shape = (*[1] * (rank - x.ndim), *x.shape)
        if set(shape[2:]) == {1}:
            return x.reshape(_at(shape, to_last(rank)) if x.ndim else ())
        return x.reshape(shape).permute_dims(to_last(rank))


def _to_first(rank: int) -> tuple[int, ...]:
    return 0, rank - 1, *range(1, rank - 1)


def _at(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _is_wide(x: Node) -> bool:
    """Whether the two layouts differ, and it is worth a pass to go from one to the other."""
    return is_nonnegative(x.shape[1] - _FEWEST_CHANNELS) and set(x.shape[2:]) != {1}


def _keeps_channels(op: OperationIr) -> bool:
    old, new = op.inputs()[0].shape, op.results[0].shape
    return len(new) > 2 and old[:2] == new[:2]


def _is_regrouping(op: OperationIr) -> bool:
    """Whether it is a view that reads channels last as easily as first."""
    if op.name != "reshape":
        return op.name == "permute_dims"
    space = op.inputs()[0].shape[2:]
    return op.results[0].shape[-len(space) :] == space


def _carries(op: OperationIr) -> bool:
    if op.name in _WINDOWED:
        return len(op.results[0].shape) < 5
    return op.name in _ANY_AXES or (op.name in OPERATIONS and OPERATIONS[op.name].elementwise)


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


def _windowed(op: OperationIr, x: Node, *others: Node) -> Node:
    """The same operation on an image of one channel, whose last axis holds the real ones."""
    attributes, space = dict(op.attributes), tuple(range(1, x.ndim - 1))
    if op.name.startswith("adaptive") and not others and set(attributes["size"]) == {1}:
        return x.apply("mean", x, axes=space, keepdims=True)
    for name, neutral in {**_NEUTRAL, "size": x.shape[-1]}.items():
        if attributes.get(name) is not None:
            attributes[name] = (*attributes[name], neutral)
    name = op.name.replace(f"{len(space)}d", f"{len(space) + 1}d")
    images = (each.reshape(each.shape[0], 1, *each.shape[1:]) for each in (x, *others))
    y = x.apply(name, *images, **attributes)
    return y.reshape(y.shape[0], *y.shape[2:])
