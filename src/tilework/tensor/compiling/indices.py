"""Checks labels and token ids before a function that has state runs.

A kernel that meets an index out of range only sets a flag, and by the time that is read the Program
has updated every weight. So the indices that follow from integers alone get a Program of their own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.dtypes import DType
from tilework.errors import IndexOutOfRangeError
from tilework.ir import Custom, Graph, GraphBuilder, Node, OperationIr, Scalar, TensorIr
from tilework.runtime import Buffer, Device
from tilework.tensor.compiling.compiled import Compiled, Options
from tilework.tensor.lazy.stream import Value
from tilework.tensor.tensor import Tensor

# The indices are the last operand. These are the operand that they count along, and its axis.
_INDEXED = {"embedding": (-2, 0), "cross_entropy": (-2, -1), "linear_cross_entropy": (-3, 0)}


class _Range(NamedTuple):
    name: str
    start: int
    stop: int


class IndexCheck(NamedTuple):
    # For each of the ranges, it gives how many indices are outside.
    compiled: Compiled
    ranges: list[_Range]
    # The positions of the arguments and the variables that it takes.
    positions: list[int]

    def __call__(self, arguments: Sequence[Tensor], inputs: Sequence[Buffer]) -> None:
        counts = self.compiled.run(arguments, [inputs[i] for i in self.positions])
        for (name, start, stop), count in zip(self.ranges, counts, strict=True):
            if count:
                raise IndexOutOfRangeError(
                    f"An index is out of range: `{name}` takes {start} to {stop - 1}, and "
                    f"{count.item()} of its indices are outside. The call has changed nothing."
                )


def index_check(
    graph: Graph, argument_count: int, constants: Sequence[Value], device: Device, options: Options
) -> IndexCheck | None:
    """For a graph that takes arguments, variables and `constants`, if it has such indices."""
    builder, first = GraphBuilder(), len(graph.inputs) - len(constants)
    taken = {i: x for i, x in enumerate(graph.inputs) if i < argument_count or _is_exact(x)}
    nodes = {x.id: builder.input(x.shape, x.dtype) for x in taken.values()}
    # Those of one shape are added up first, so that an unrolled loop needs few kernels.
    strays: dict[_Range, dict[object, Node]] = {}
    for op in graph.operations:
        if (valid := _range(op)) and (indices := nodes.get(op.inputs()[-1].id)) is not None:
            wide, totals = indices.astype(DType.INT64), strays.setdefault(valid, {})
            outside = ((wide < valid.start) | (wide >= valid.stop)).astype(DType.INT32)
            totals[wide.shape] = totals[wide.shape] + outside if wide.shape in totals else outside
        is_cheap = not isinstance(op, Custom) and all(map(_is_exact, op.results))
        if is_cheap and all(x.id in nodes for x in op.inputs()):
            operands = [x if isinstance(x, Scalar) else nodes[x.id] for x in op.operands]
            nodes.update(zip((x.id for x in op.results), builder.copy(op, operands), strict=True))
    if not strays:
        return None
    positions, own = (
        [i for i in taken if i < first],
        [constants[i - first] for i in taken if i >= first],
    )
    counts = builder.build([_total([*totals.values()]) for totals in strays.values()])
    compiled = Compiled(counts, own, device, options, len(positions) - argument_count)
    return IndexCheck(compiled, [*strays], positions)


def _range(op: OperationIr) -> _Range | None:
    name = op.name.removesuffix("_backward")
    if op.name in ("take", "take_along_axis"):
        size = op.inputs()[0].shape[op.attribute("axis")]
        return _Range(name, -size, size) if isinstance(size, int) else None
    if name not in _INDEXED:
        return None
    position, axis = _INDEXED[name]
    size = op.inputs()[position].shape[axis]
    return _Range(name, 0, size) if isinstance(size, int) else None


def _total(parts: list[Node]) -> Node:
    first, *rest = (x.apply("sum", x, axes=tuple(range(x.ndim))) for x in parts)
    return sum(rest, first)


def _is_exact(x: TensorIr) -> bool:
    return isinstance(x.dtype, DType) and not x.dtype.is_float
