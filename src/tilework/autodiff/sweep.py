"""Reverse mode: recording a graph's operations in a builder, and then their rules, last first."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

from tilework.autodiff.rule import (
    Constant,
    Entry,
    Formula,
    Gradients,
    Refusal,
    Substitute,
    Use,
    after,
    zeros,
)
from tilework.autodiff.variable import Variable
from tilework.dtypes import Quantized
from tilework.errors import UnsupportedError
from tilework.ir import OPERATIONS, Custom, Drop, Graph, GraphBuilder, Node, OperationIr, Scalar
from tilework.ir.rules import is_float
from tilework.ops import Decomposition, OperationRegistry, PerOperation
from tilework.ops.implementation import call
from tilework.runtime import get_device

# The operation that stands for its subgraph, and keeps none of the values inside it.
RECOMPUTE = "recompute"
# By an operation's name. `table` fills it, so that rules can use this module too.
ENTRIES: dict[str, Entry] = {}

Operands = Sequence[Variable | Scalar]


class _Record(NamedTuple):
    op: OperationIr
    operands: Operands
    results: list[Variable]


class Sweep:
    def __init__(self, builder: GraphBuilder, entries: Mapping[str, Entry] = ENTRIES) -> None:
        self._builder, self._entries = builder, entries
        self._records: list[_Record] = []

    def forward(self, graph: Graph, arguments: Sequence[Variable]) -> list[Variable]:
        variables = {x.id: each for x, each in zip(graph.inputs, arguments, strict=True)}
        for op in graph.operations:
            if not isinstance(op, Drop):
                operands = [x if isinstance(x, Scalar) else variables[x.id] for x in op.operands]
                results = self._apply(op, operands)
                variables.update(zip((x.id for x in op.results), results, strict=True))
        return [variables[x.id] for x in graph.outputs]

    def backward(self, outputs: Sequence[Variable], gradients: Sequence[Node | None]) -> None:
        """Afterwards each active argument has its gradient."""
        for output, seed in zip(outputs, gradients, strict=True):
            if seed is not None and output.is_active:
                output.add(seed)
        for op, operands, results in reversed(self._records):
            totals = [x.gradient() for x in results]
            if all(x is None for x in totals):
                continue
            wanted = [isinstance(x, Variable) and x.is_active for x in operands]
            given = self._gradients(Use(op, [x.node for x in results], totals, wanted), operands)
            for position, (x, gradient) in enumerate(zip_longest(operands, given)):
                if isinstance(x, Variable) and x.is_active:
                    if gradient is None:
                        raise _no_gradient(f"Operand {position} of `{op.name}`", Refusal())
                    x.add(gradient)

    def _apply(self, op: OperationIr, operands: Operands) -> list[Variable]:
        entry, tensors = self._entries.get(op.name), _tensors(operands)
        is_active = any(x.is_active for x in tensors) and not isinstance(entry, Constant)
        if is_active and isinstance(entry, Substitute):
            return self.forward(_traced(entry.build, op.operands, op.attributes), tensors)
        if isinstance(op, Custom) and op.name == RECOMPUTE:
            results = Sweep(self._builder, self._entries).forward(op.subgraphs[0], tensors)
        else:
            nodes = self._builder.copy(op, _nodes(operands))
            results = [Variable(x, is_active and is_float(x.dtype)) for x in nodes]
        if any(x.is_active for x in results):
            self._records.append(_Record(op, operands, results))
        return results

    def _gradients(self, use: Use, operands: Operands) -> Gradients:
        op, gradient = use.op, use.gradients[0]
        if isinstance(op, Custom) and op.name == RECOMPUTE:
            signal = next(x for x in use.gradients if x is not None)
            return self._through(_delayed(op.subgraphs[0], signal), use, operands, signal)
        match entry := self._entries.get(op.name) or _implied(op):
            case Refusal():
                raise _no_gradient(f"`{op.name}`", entry)
            case Formula(build):
                try:
                    return self._through(_traced(build, op.operands, op.attributes), use, operands)
                except UnsupportedError as error:
                    raise UnsupportedError(f"In `{op.name}`: {error}") from None
        assert callable(entry)
        gradient = zeros(use.result) if gradient is None else gradient
        return call(entry, op.attributes, use, gradient, *_nodes(operands))

    def _through(self, graph: Graph, use: Use, operands: Operands, *more: Node) -> Gradients:
        """The gradients of a graph that gives what the operation gives."""
        inner = Sweep(self._builder, self._entries)
        copies = [x.fresh() if isinstance(x, Variable) else x for x in operands]
        outputs = inner.forward(graph, [*_tensors(copies), *map(Variable, more)])
        inner.backward(outputs, use.gradients)
        return [x.total() if isinstance(x, Variable) and x.is_active else None for x in copies]


def pull_back(
    function: Callable[..., Node], operands: Sequence[Node], gradient: Node, **attributes: Any
) -> list[Node | None]:
    """For each operand of floats, its gradient, given that of what `function` makes of them."""
    graph = _traced(function, [x.tensor for x in operands], attributes)
    sweep, variables = Sweep(gradient.builder), [Variable(x, is_float(x.dtype)) for x in operands]
    sweep.backward(sweep.forward(graph, variables), [gradient])
    return [x.total() if x.is_active else None for x in variables]


def backward_form(use: Use, gradient: Node, *operands: Node) -> Gradients:
    """The rule of each operation X for which the table has X_backward."""
    name = f"{use.op.name}_backward"
    places = range(len(operands))[OPERATIONS[name].gradients or slice(0)]
    results = gradient.builder.apply_many(name, gradient, *operands, **use.op.attributes)
    given = dict(zip(places, results, strict=True))
    return [given.get(place) for place in range(len(operands))]


def _implied(op: OperationIr) -> Entry:
    """For an operation without an entry: its backward form, or else its decomposition."""
    if not isinstance(op, Custom) and f"{op.name}_backward" in OPERATIONS:
        return backward_form
    build = decomposition(op)
    return Refusal() if build is None else Formula(build)


def decomposition(op: OperationIr) -> Callable[..., Any] | None:
    """That of the default device. It is the same function of its operands on any."""
    registry, context = OperationRegistry.instance(), get_device().context
    dtypes = [x.dtype for x in op.inputs()]
    if not registry.has(op.name, dtypes, context.device_type):
        return None
    made = registry.create(op.name, dtypes, context)
    made = made.choose(op) if isinstance(made, PerOperation) else made
    return made.build if isinstance(made, Decomposition) else None


def _no_gradient(what: str, refusal: Refusal) -> UnsupportedError:
    return UnsupportedError(
        f"{what} has no gradient. {refusal.remedy}, or hold it constant with `stop_gradient`."
    )


def _traced(
    build: Callable[..., Any], operands: Sequence[Any], attributes: Mapping[str, Any]
) -> Graph:
    builder = GraphBuilder()
    nodes = [x if isinstance(x, Scalar) else builder.input(x.shape, x.dtype) for x in operands]
    built = call(build, attributes, *nodes)
    return builder.build([built] if isinstance(built, Node) else built)


def _delayed(graph: Graph, signal: Node) -> Graph:
    """The graph with a last input for which it waits. Nothing in it is a repeat of `graph`."""
    builder = GraphBuilder()
    nodes = {x.id: builder.input(*x.type) for x in graph.inputs}
    inputs, delay = set(nodes), partial(after, signal=builder.input(*signal.type))
    for op in graph.operations:
        operands = [x if isinstance(x, Scalar) else nodes[x.id] for x in op.operands]
        if all(x.id in inputs for x in op.inputs()):
            # One operand is enough, which leaves a weight as it is packed.
            for position, x in enumerate(operands):
                if isinstance(x, Node) and not isinstance(x.dtype, Quantized):
                    operands[position] = delay(x)
                    break
        nodes.update(zip((x.id for x in op.results), builder.copy(op, operands), strict=True))
    return builder.build(nodes[x.id] for x in graph.outputs)


def _tensors(operands: Operands) -> list[Variable]:
    return [x for x in operands if isinstance(x, Variable)]


def _nodes(operands: Operands) -> list[Node | Scalar]:
    return [x.node if isinstance(x, Variable) else x for x in operands]
