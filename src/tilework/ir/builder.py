"""Building a Graph by doing arithmetic on its nodes."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tilework.dtypes import ElementType
from tilework.errors import ArgumentError, ShapeError, TraceError
from tilework.ir.dims import Dim, Expr, evaluate, symbol, symbols
from tilework.ir.graph import Custom, Graph, check_donations
from tilework.ir.operation import Drop, Init, OperationIr, make_operation
from tilework.ir.traced import Traced, record_promoted, tensor_type
from tilework.ir.values import (
    Attributes,
    Number,
    Operand,
    Scalar,
    TensorIr,
    TensorStatus,
    TensorType,
)

T = TypeVar("T", bound=Traced)


class Node(Traced):
    """A tensor of a graph that is being built."""

    __slots__ = ("builder", "tensor")

    def __init__(self, builder: "GraphBuilder", tensor: TensorIr) -> None:
        self.builder = builder
        self.tensor = tensor.with_status(TensorStatus.READ_ONLY)

    @property
    def type(self) -> TensorType:
        return self.tensor.type

    def apply(self, name: str, *operands: Any, **attributes: Any) -> "Node":
        return self.builder.apply(name, *operands, **attributes)

    def call_graph(self, graph: Graph, arguments: Sequence["Node"]) -> tuple["Node", ...]:
        return replay(graph, arguments, self.builder.copy)

    def __bool__(self) -> bool:
        raise TraceError("A node has no value yet, so Python cannot branch on it. Use `where`.")

    def __repr__(self) -> str:
        return f"Node({self.tensor}: {self.type})"


class GraphBuilder:
    """Records the operations that are applied to its nodes, to make a `Graph` of them."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self.operations: list[OperationIr] = []

    def input(self, shape: Sequence[Dim], dtype: ElementType) -> Node:
        """A node for a new input of this shape and type."""
        tensor = TensorIr(next(self._ids), *tensor_type(shape, dtype))
        return self._append(Init.of(tensor))[0]

    def apply(self, name: str, /, *operands: Node | Scalar | Number, **attributes: Any) -> Node:
        """Record an operation of the table, casting its operands to their common type."""
        results = self.apply_many(name, *operands, **attributes)
        if len(results) != 1:
            raise ArgumentError(f"{name} has {len(results)} results. Use `apply_many`.")
        return results[0]

    def apply_many(
        self, name: str, /, *operands: Node | Scalar | Number, **attributes: Any
    ) -> tuple[Node, ...]:
        """`apply` for an operation with any number of results."""
        return record_promoted(self._record, name, operands, attributes)

    def custom(
        self,
        name: str,
        operands: Sequence[Node | Scalar],
        results: Iterable[TensorType],
        attributes: Mapping[str, Any] | None = None,
        subgraphs: Iterable[Graph] = (),
    ) -> tuple[Node, ...]:
        """Record an operation outside the table, whose results have these types."""
        tensors = self._new_tensors(results)
        return self._append(
            Custom(name, self._operands(operands), tensors, Attributes(attributes), (*subgraphs,))
        )

    def copy(self, op: OperationIr, operands: Sequence[Node | Scalar]) -> tuple[Node, ...]:
        """Record another graph's operation on these operands, which have its operands' types."""
        results = self._new_tensors(x.type for x in op.results)
        return self._append(op.replace(self._operands(operands), results))

    def build(self, outputs: Iterable[Node], donations: Iterable[tuple[int, int]] = ()) -> Graph:
        """The graph of every input, and of the operations that `outputs` depend on."""
        results = tuple(map(self._tensor, outputs))
        needed = {x.id for x in results}
        inputs, operations = [], []
        for op in reversed(self.operations):
            if isinstance(op, Init):
                inputs.append(op.results[0].with_status(TensorStatus.READ_ONLY))
            elif any(x.id in needed for x in op.results):
                operations.append(op)
                needed.update(x.id for x in op.inputs())
        graph = Graph((*inputs[::-1],), results, (*operations[::-1],), tuple(sorted(donations)))
        check_donations(graph)
        return graph

    def _record(
        self, name: str, operands: Sequence[Node | Scalar], attributes: Mapping[str, Any]
    ) -> tuple[Node, ...]:
        return self._append(make_operation(name, self._operands(operands), attributes, self._ids))

    def _append(self, op: OperationIr) -> tuple[Node, ...]:
        self.operations.append(op)
        return tuple(Node(self, tensor) for tensor in op.results)

    def _new_tensors(self, types: Iterable[TensorType]) -> tuple[TensorIr, ...]:
        return tuple(TensorIr(next(self._ids), *x, TensorStatus.NOT_INIT) for x in types)

    def _operands(self, operands: Iterable[Node | Scalar]) -> tuple[Operand, ...]:
        return tuple(x if isinstance(x, Scalar) else self._tensor(x) for x in operands)

    def _tensor(self, node: Node) -> TensorIr:
        if not isinstance(node, Node) or node.builder is not self:
            raise TraceError(f"{node!r} is not a node of this graph. Pass it in as an input.")
        return node.tensor


def replay(
    graph: Graph,
    arguments: Sequence[T],
    copy: Callable[[OperationIr, Sequence[T | Scalar]], tuple[T, ...]],
) -> tuple[T, ...]:
    """Record a graph's operations again with `copy`, its symbols taking the arguments' sizes."""
    sizes = bind_sizes([x.type for x in graph.inputs], [x.type for x in arguments])
    values = {x.id: argument for x, argument in zip(graph.inputs, arguments, strict=True)}
    for op in graph.operations:
        if not isinstance(op, Drop):
            operands = [x if isinstance(x, Scalar) else values[x.id] for x in op.operands]
            results = copy(_with_sizes(op, sizes) if sizes else op, operands)
            values.update(zip((x.id for x in op.results), results, strict=True))
    return tuple(values[x.id] for x in graph.outputs)


def bind_sizes(expected: Sequence[TensorType], given: Sequence[TensorType]) -> dict[str, Dim]:
    """The values of the symbols that make the `expected` types the `given` ones."""
    if len(expected) != len(given):
        raise ArgumentError(f"The graph takes {len(expected)} tensors, but got {len(given)}.")
    sizes: dict[str, Dim] = {}
    for wanted, actual in zip(expected, given, strict=True):
        for dim, size in zip(wanted.shape, actual.shape, strict=False):
            if isinstance(dim, Expr) and dim == symbol(name := min(symbols(dim))):
                sizes.setdefault(name, size)
    for position, (wanted, actual) in enumerate(zip(expected, given, strict=True)):
        if len(wanted.shape) != len(actual.shape) or _substitute(wanted, sizes) != actual:
            where = "".join(f", {name} = {size}" for name, size in sizes.items())
            raise ShapeError(f"Argument {position} must be {wanted}{where}, but is {actual}.")
    return sizes


def _with_sizes(op: OperationIr, sizes: Mapping[str, Dim]) -> OperationIr:
    def resize(x: TensorIr) -> TensorIr:
        return TensorIr(x.id, _substitute(x.shape, sizes), x.dtype, x.status)

    operands = [x if isinstance(x, Scalar) else resize(x) for x in op.operands]
    attributes = {name: _substitute(value, sizes) for name, value in op.attributes.items()}
    if not isinstance(op, Custom):
        # Sizes that could not be judged as symbols can be now.
        return make_operation(op.name, operands, attributes, (x.id for x in op.results))
    results = tuple(map(resize, op.results))
    return Custom(op.name, tuple(operands), results, Attributes(attributes), op.subgraphs)


def _substitute(value: Any, sizes: Mapping[str, Dim]) -> Any:
    if isinstance(value, tuple):
        return tuple(_substitute(item, sizes) for item in value)
    return evaluate(value, sizes) if isinstance(value, Expr) else value
