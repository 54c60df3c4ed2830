"""What follows from knowing that a graph's last inputs are weights, which never change."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilework.compiler.context import Context
from tilework.compiler.simplify import Operands, rewrite
from tilework.dtypes import DType, Quantized
from tilework.ir import (
    Expr,
    Graph,
    GraphBuilder,
    Node,
    OperationIr,
    Scalar,
    TensorIr,
    element_count,
    is_nonnegative,
    plain_dtype,
)
from tilework.ops import Element

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def constant_ids(graph: Graph, argument_count: int) -> set[int]:
    """The weights, and all that is computed from weights and numbers alone."""
    known = {x.id for x in graph.inputs[argument_count:]}
    for op in graph.operations:
        sizes = tuple(x.shape for x in op.results), *op.attributes.values()
        if all(x.id in known for x in op.inputs()) and not _has_symbols(sizes):
            known.update(x.id for x in op.results)
    return known


def _has_symbols(value: object) -> bool:
    return any(map(_has_symbols, value)) if isinstance(value, tuple) else isinstance(value, Expr)


def fix_products(graph: Graph, argument_count: int) -> Graph:
    """Each product with a constant matrix becomes `fixed_linear`, which may narrow that."""
    constants = constant_ids(graph, argument_count)

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if op.name in ("linear", "matmul") and op.results[0].id not in constants:
            x, weight = (each for each in operands if isinstance(each, Node))
            types = [plain_dtype(each.dtype) for each in (x, weight, op.results[0])]
            is_float = all(each.is_float and each.compute is types[0].compute for each in types)
            if op.inputs()[1].id in constants and weight.ndim == 2 and is_float:
                weight = weight if op.name == "linear" else weight.T
                attributes = {"dtype": types[-1]}
                return builder.custom("fixed_linear", [x, weight], [op.results[0].type], attributes)
        return builder.copy(op, operands)

    return rewrite(graph, rule)


class _Filter(NamedTuple):
    """A convolution and what has been folded into it so far."""

    op: OperationIr
    x: Node
    weight: Node
    # One for each channel, with the result's last axes after it.
    bias: Node | None = None

    def then(self, name: str, operand: Node) -> "_Filter":
        if name in ("add", "subtract"):
            term = operand if name == "add" else -operand
            return self._replace(bias=term if self.bias is None else self.bias + term)
        weight = operand.apply(name, self.weight, operand.reshape((*operand.shape, 1)))
        bias = None if self.bias is None else operand.apply(name, self.bias, operand)
        return self._replace(weight=weight, bias=bias)

    def result(self) -> Node:
        (y,) = self.x.builder.copy(self.op, [self.x, self.weight])
        return y if self.bias is None else y + self.bias


def fold_into_convolutions(graph: Graph, argument_count: int) -> Graph:
    """Constant scales and shifts of channels, such as batch norm's, go into weight and bias.

    The result has a further output for each scale, which is its gain. It is right only if those
    are finite, as infinite weights of both signs would sum to NaN.
    """
    constants = constant_ids(graph, argument_count)
    uses = Counter(x.id for x in graph.outputs)
    uses.update(x.id for op in graph.operations for x in op.inputs())
    filters: dict[int, _Filter] = {}
    gains: list[Node] = []

    def is_per_channel(x: TensorIr, image: TensorIr) -> bool:
        channels = (1, image.shape[1], *[1] * (len(image.shape) - 2))
        return x.id in constants and x.shape in (channels, channels[1:])

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        result, nodes = op.results[0], [x for x in operands if isinstance(x, Node)]
        if op.name in CONVOLUTIONS and op.inputs()[1].id in constants:
            filters[result.id] = _Filter(op, nodes[0], nodes[1])
        sides = {"add": (0, 1), "multiply": (0, 1), "subtract": (0,), "divide": (0,)}
        for side in sides.get(op.name, ()):
            image, other = op.operands[side], op.operands[1 - side]
            if isinstance(image, Scalar) or isinstance(other, Scalar):
                continue
            if image.id in filters and uses[image.id] == 1 and is_per_channel(other, image):
                # A narrower weight would be rounded a second time.
                if plain_dtype(result.dtype).bits < 32:
                    break
                operand = nodes[1 - side].reshape(other.shape[1 - len(result.shape) :])
                filters[result.id] = filters[image.id].then(op.name, operand)
                if op.name in ("multiply", "divide"):
                    gains.append(builder.apply(op.name, 1.0, operand.astype(DType.FP32)))
                return [filters[result.id].result()]
        return builder.copy(op, operands)

    return rewrite(graph, rule, lambda outputs: outputs + gains)


def split_setup(graph: Graph, argument_count: int, context: Context) -> tuple[Graph, Graph]:
    """A graph from weights to constants, and one from the arguments and those to the outputs."""
    known = constant_ids(graph, argument_count)
    needed = {x.id: x for x in reversed(graph.outputs)}
    operations = []
    for op in reversed(graph.operations):
        if any(x.id in needed for x in op.results) and (
            op.results[0].id not in known or _is_better_repeated(op, context)
        ):
            operations.append(op)
            needed |= {x.id: x for x in op.inputs()}
    constants = known - {x.id for op in operations for x in op.results}
    # In the order of their use, so that a run reads straight through them.
    folded = tuple(x for id, x in reversed(needed.items()) if id in constants)
    main = Graph(graph.inputs[:argument_count] + folded, graph.outputs, tuple(operations[::-1]))
    fixed = tuple(op for op in graph.operations if op.results[0].id in known)
    return Graph(graph.inputs[argument_count:], folded, fixed), main


def _is_better_repeated(op: OperationIr, context: Context) -> bool:
    """Whether the operation should run each time, although its result is always the same."""
    implementation, inputs = context.implementation(op), op.inputs()
    if not inputs:
        return True
    if not (isinstance(implementation, Element) and implementation.is_free):
        return False
    spare = element_count(inputs[0].shape) - element_count(op.results[0].shape)
    # A copy of quantized blocks would be rounded again.
    return not is_nonnegative(spare) or isinstance(op.results[0].dtype, Quantized)
