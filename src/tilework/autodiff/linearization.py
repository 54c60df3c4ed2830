"""From a graph to the two graphs of its gradient."""

from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

from tilework.autodiff.patterns import fuse_patterns
from tilework.autodiff.rule import Entry, gradient_dtype
from tilework.autodiff.sweep import Sweep
from tilework.autodiff.table import ENTRIES
from tilework.autodiff.variable import Variable
from tilework.ir import Graph, GraphBuilder, TensorIr


class Linearization(NamedTuple):
    # From the inputs to the outputs, and then what `backward` needs of its work: the residuals.
    forward: Graph
    # From the residuals, the outputs' gradients, and any inputs that rules have added.
    backward: Graph


def linearize(
    graph: Graph, input_count: int, output_count: int, entries: Mapping[str, Entry] | None = None
) -> Linearization:
    """The gradients of so many first inputs, from those of so many first outputs.

    `entries` has the rules of operations that the table lacks.
    """
    builder = GraphBuilder()
    sweep = Sweep(builder, ChainMap({**(entries or {})}, ENTRIES))
    inputs = [Variable(builder.input(*x.type), i < input_count) for i, x in enumerate(graph.inputs)]
    outputs = sweep.forward(fuse_patterns(graph), inputs)
    # A builder numbers its tensors in order.
    boundary = sum(len(op.results) for op in builder.operations)
    seeds = [
        builder.input(x.node.shape, gradient_dtype(x.node.dtype)) for x in outputs[:output_count]
    ]
    sweep.backward(outputs[:output_count], seeds)
    gradients = [x.total() for x in inputs[:input_count]]

    whole = builder.build([*(x.node for x in outputs), *gradients])
    return _split(whole, boundary, len(outputs))


def _split(whole: Graph, boundary: int, output_count: int) -> Linearization:
    """The tensors whose ids are below `boundary` are the forward graph's."""
    early = tuple(op for op in whole.operations if op.results[0].id < boundary)
    late, gradients = whole.operations[len(early) :], whole.outputs[output_count:]
    read: dict[int, TensorIr] = {x.id: x for op in late for x in op.inputs()}
    read |= {x.id: x for x in gradients}
    residuals = tuple(x for id, x in read.items() if id < boundary)
    count = sum(x.id < boundary for x in whole.inputs)
    return Linearization(
        Graph(whole.inputs[:count], whole.outputs[:output_count] + residuals, early),
        Graph(residuals + whole.inputs[count:], gradients, late),
    )
