"""Passes from a graph to a graph: down to the operations that have formulas and kernels."""

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from tilework.compiler.context import Context
from tilework.dtypes import ElementType
from tilework.errors import CompileError
from tilework.ir import (
    OPERATIONS,
    Attributes,
    Custom,
    Drop,
    Graph,
    GraphBuilder,
    Node,
    OperationIr,
    Scalar,
    definition,
)
from tilework.ops import Decomposition, Element, Kernel
from tilework.ops.implementation import call

Operands: TypeAlias = Sequence[Node | Scalar]
Rule: TypeAlias = Callable[[GraphBuilder, OperationIr, Operands], Sequence[Node]]

# The attribute in which a fused operation says what it replaced, and why.
FUSION = "fused_from"
_DEEPEST_DECOMPOSITION = 16


def simplify(graph: Graph, context: Context) -> Graph:
    for _ in range(_DEEPEST_DECOMPOSITION):
        # A pattern may name an operation that would be decomposed, or one that decomposing gives.
        graph = _apply_patterns(_merge_repeats(_prepare(graph, context), context), context)
        composites = [
            op for op in graph.operations if isinstance(context.implementation(op), Decomposition)
        ]
        if not composites:
            return _merge_reshapes(graph)
        graph = decompose(graph, context)
    raise CompileError(
        f"The decomposition of `{composites[0].name}` never ends. Write it in other operations."
    )


def rewrite(
    graph: Graph, rule: Rule, finish: Callable[[list[Node]], list[Node]] = lambda nodes: nodes
) -> Graph:
    builder = GraphBuilder()
    nodes = {x.id: builder.input(x.shape, x.dtype) for x in graph.inputs}
    for op in graph.operations:
        if not isinstance(op, Drop):
            operands = [x if isinstance(x, Scalar) else nodes[x.id] for x in op.operands]
            nodes.update(zip((x.id for x in op.results), rule(builder, op, operands), strict=True))
    return builder.build(finish([nodes[x.id] for x in graph.outputs]), graph.donations)


def lift_scalars(graph: Graph) -> Graph:
    """The result takes the graph's scalars as further inputs."""
    return rewrite(graph, _lift_scalars)


def _lift_scalars(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
    lifted = [
        builder.input((), operand_dtype(op, position)) if isinstance(x, Scalar) else x
        for position, x in enumerate(operands)
    ]
    return builder.copy(op, lifted)


def lift_literals(graph: Graph, context: Context) -> tuple[Graph, list[Scalar]]:
    """The numbers that decompositions gave to kernels become inputs, so launches share code."""
    literals: list[Scalar] = []

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if not isinstance(context.implementation(op), Kernel):
            return builder.copy(op, operands)
        literals.extend(x for x in operands if isinstance(x, Scalar))
        return _lift_scalars(builder, op, operands)

    return rewrite(graph, rule) if graph.scalars else graph, literals


def operand_dtype(op: OperationIr, position: int) -> ElementType:
    """The type that a scalar operand takes: that of the tensors beside it."""
    if op.name in OPERATIONS:
        row = definition(op.name)
        if op.name in ("full", "cast"):
            return op.results[0].dtype
        if position in range(len(op.operands))[row.shared]:
            tensors = [x for x in op.operands[row.shared] if not isinstance(x, Scalar)]
            return (tensors or op.operands[row.shared])[0].dtype
    return op.operands[position].dtype


def decompose(graph: Graph, context: Context, only: Container[str] | None = None) -> Graph:
    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        implementation = context.implementation(op) if only is None or op.name in only else None
        if not isinstance(implementation, Decomposition):
            return builder.copy(op, operands)
        built = call(implementation.build, op.attributes, *operands)
        nodes = [built] if isinstance(built, Node) else built
        if [node.type for node in nodes] != [x.type for x in op.results]:
            given = ", ".join(str(node.type) for node in nodes)
            raise CompileError(f"The decomposition of `{op}` gives {given}. Convert its result.")
        return nodes

    return rewrite(graph, rule)


def _prepare(graph: Graph, context: Context) -> Graph:
    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        # An operation without an entry may yet be swallowed by a pattern.
        implementation = context.has(op) and context.implementation(op)
        if isinstance(implementation, Kernel) and implementation.prepare:
            operands = call(implementation.prepare, op.attributes, *operands)
        return builder.copy(op, operands)

    return rewrite(graph, rule)


def _merge_repeats(graph: Graph, context: Context) -> Graph:
    seen: dict[object, Sequence[Node]] = {}

    def is_view(op: OperationIr) -> bool:
        implementation = context.has(op) and context.implementation(op)
        return isinstance(implementation, Element) and implementation.is_free

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        # A tensor that is made from nothing may be updated in place, so each stays its own.
        if not op.inputs() or (isinstance(op, Custom) and not is_view(op)):
            return builder.copy(op, operands)
        key = op.name, op.attributes, *(x if isinstance(x, Scalar) else x.tensor for x in operands)
        if key not in seen:
            seen[key] = builder.copy(op, operands)
        return seen[key]

    return rewrite(graph, rule)


def _merge_reshapes(graph: Graph) -> Graph:
    sources: dict[int, Node] = {}

    def rule(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
        if op.name != "reshape" or not isinstance(x := operands[0], Node):
            return builder.copy(op, operands)
        source = sources.get(x.tensor.id, x)
        result = source.reshape(op.results[0].shape)
        sources[result.tensor.id] = source
        return [result]

    return rewrite(graph, rule)


def _apply_patterns(graph: Graph, context: Context) -> Graph:
    matches = context.operations.find_fused(graph, context.device.id.type, context.variant)
    fused = {}
    for match in matches:
        origin = *(op.name for op in match.operations), match.reason
        attributes = {**match.attributes, FUSION: origin}
        fused[match.root] = Custom(
            match.meta.name, match.inputs, match.root.results, Attributes(attributes)
        )
    if not fused:
        return graph
    operations = tuple(fused.get(op, op) for op in graph.operations)
    # Rebuilding drops the operations that the fused ones swallowed.
    shorter = _merge_repeats(_prepare(replace(graph, operations=operations), context), context)
    # A fused operation may be part of another pattern.
    has_shrunk = len(shorter.operations) < len(graph.operations)
    return _apply_patterns(shorter, context) if has_shrunk else shorter


def separate_outputs(graph: Graph) -> Graph:
    """Copy each output that is an input or another output, unless it is state that stays put."""

    def finish(outputs: list[Node]) -> list[Node]:
        # A rebuilt graph numbers its inputs first.
        taken = set(range(len(graph.inputs)))
        for position in sorted(range(len(outputs)), key=lambda i: i not in donated):
            node = outputs[position]
            if node.tensor.id in taken and donated.get(position) != node.tensor.id:
                (outputs[position],) = node.builder.custom("copy", [node], [node.type])
            taken.add(node.tensor.id)
        return outputs

    donated = {target: source for source, target in graph.donations}
    return rewrite(graph, GraphBuilder.copy, finish)
