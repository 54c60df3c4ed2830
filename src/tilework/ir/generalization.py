"""From a graph that has been seen at several sizes, one graph that serves them all.

Every size that a graph mentions is a site. Sites that agreed in each sample share a symbol, and
a site that never changed stays a constant. The operations' rules then tie the symbols together.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from tilework.errors import TileworkError
from tilework.ir.dims import Dim, Expr, Shape, element_count, evaluate, exact_div, symbol, symbols
from tilework.ir.graph import Custom, Graph
from tilework.ir.operation import OperationIr, make_operation
from tilework.ir.values import Attributes, Scalar, TensorIr

# The size at every site, in the order of `sizes_of` over a graph's operations.
Sample: TypeAlias = Sequence[int]
# The size at one site, in every sample.
_History: TypeAlias = tuple[int, ...]

_SIZE_ATTRIBUTES = ("shape", "starts", "before", "after")
# From this many elements on, the speed of a tensor's kernels matters more than their number.
LARGE_TENSOR = 1 << 15
_SHORT_ROWS = range(1, 17)
# A length that is a multiple of this holds whole blocks and whole vectors.
_LARGEST_UNIT = 32


def _resize(op: OperationIr, size: Callable[[Dim], Dim]) -> OperationIr:
    """`op` with `size` applied at each of its sites. Nothing is checked."""

    def tensor(x: TensorIr) -> TensorIr:
        return TensorIr(x.id, tuple(map(size, x.shape)), x.dtype, x.status)

    operands = tuple(x if isinstance(x, Scalar) else tensor(x) for x in op.operands)
    results = tuple(map(tensor, op.results))
    changed = {name: tuple(map(size, op.attributes[name])) for name in _size_attributes(op)}
    attributes = Attributes({**op.attributes, **changed}) if changed else op.attributes
    return replace(op, operands=operands, results=results, attributes=attributes)


def sizes_of(op: OperationIr) -> list[Dim]:
    """The size at each site, in the order in which `_resize` visits them."""
    shapes = [x.shape for x in op.nodes()] + [op.attributes[n] for n in _size_attributes(op)]
    return [size for shape in shapes for size in shape]


def outline_of(op: OperationIr) -> str:
    """All about `op` but those of its sizes that a symbol may stand for."""
    sized, tensors = _size_attributes(op), op.nodes()
    broadcasts = op.name == "broadcast_to" or len({x.shape for x in op.inputs()} - {()}) > 1
    shapes = [_kept_sizes(x.shape, broadcasts) for x in tensors]
    attributes = [(name, value) for name, value in op.attributes.items() if name not in sized]
    kinds = [isinstance(x, Scalar) and x.dtype for x in op.operands]
    return repr((op.name, kinds, [x.dtype for x in tensors], shapes, attributes))


def _kept_sizes(shape: Shape, broadcasts: bool) -> list[Dim | None]:
    kept: list[Dim | None] = [n if n == 0 or (n == 1 and broadcasts) else None for n in shape]
    # A kernel has to know that rows are short, or it spends a whole vector on each.
    if (
        isinstance(count := element_count(shape), int)
        and count >= LARGE_TENSOR
        and shape[-1] in _SHORT_ROWS
    ):
        kept[-1] = shape[-1]
    return kept


def _size_attributes(op: OperationIr) -> list[str]:
    names = () if isinstance(op, Custom) else _SIZE_ATTRIBUTES
    return [name for name in names if isinstance(op.attributes.get(name), tuple)]


def generalize(
    graph: Graph, samples: Sequence[Sample], is_complete: bool = False
) -> tuple[Graph, dict[str, int]]:
    """A symbolic form of `graph`, whose own sizes are the last sample, and each symbol's site.

    If the samples are `complete`, it serves no others. A site may then be a multiple of its symbol,
    and custom operations are taken to hold at each.
    """
    histories = list(zip(*samples, strict=True))
    solver = _Solver(histories, _LARGEST_UNIT if is_complete else 1)
    remaining = iter(histories)
    sites = [list(itertools.islice(remaining, len(sizes_of(op)))) for op in graph.operations]
    for op, own in zip(graph.operations, sites, strict=True):
        if not (is_complete and isinstance(op, Custom)):
            solver.satisfy(op, own)
    if not is_complete:
        solver.relate_starts(graph, sites)

    operations = tuple(map(solver.symbolic, graph.operations, sites))
    shapes = {x.id: x.shape for op in operations for x in op.nodes()}
    inputs, outputs = (
        tuple(replace(x, shape=shapes[x.id]) for x in tensors)
        for tensors in (graph.inputs, graph.outputs)
    )
    return Graph(inputs, outputs, operations, graph.donations), solver.free_symbols()


class _Solver:
    """Holds a size for each history, and narrows them by substitution."""

    def __init__(self, histories: Sequence[_History], largest_unit: int) -> None:
        self._sizes: dict[_History, Dim] = {}
        self._sites: dict[str, int] = {}
        self._latest: dict[str, int] = {}
        for site, history in enumerate(histories):
            if len(set(history)) == 1:
                self._sizes[history] = history[0]
            elif history not in self._sizes:
                name, unit = f"n{len(self._sites)}", math.gcd(largest_unit, *history)
                self._sizes[history] = symbol(name) * unit
                self._sites[name], self._latest[name] = site, history[-1] // unit

    def free_symbols(self) -> dict[str, int]:
        return dict(self._sites)

    def symbolic(self, op: OperationIr, sites: Sequence[_History]) -> OperationIr:
        remaining = iter(sites)
        return _resize(op, lambda _: self._sizes[next(remaining)])

    def satisfy(self, op: OperationIr, sites: Sequence[_History]) -> None:
        """Narrow the sizes until the operation's rule holds, if need be to constants."""
        while names := {name for site in sites for name in symbols(self._sizes[site])}:
            try:
                differences = self._differences(self.symbolic(op, sites), sites)
                difference = next(filter(None, differences), None)
            # A rule that compares or counts with a size raises TypeError for a symbol.
            except (TileworkError, TypeError):
                self._fix(names)
                continue
            if difference is None:
                return
            self._solve(difference, names)

    def relate_starts(self, graph: Graph, sites: Sequence[Sequence[_History]]) -> None:
        """Starts that move in step share a symbol, or an unrolled loop would have one a turn."""
        lengths = {
            name
            for op, own in zip(graph.operations, sites, strict=True)
            for x in self.symbolic(op, own).nodes()
            for size in x.shape
            for name in symbols(size)
        }
        leaders: dict[_History, tuple[Expr, int]] = {}
        for history in sorted(self._sizes):
            size = self._sizes[history]
            if isinstance(size, Expr) and (name := _name(size)) and name not in lengths:
                moves = tuple(n - history[0] for n in history)
                leader, first = leaders.setdefault(moves, (size, history[0]))
                if leader != size:
                    self._substitute(name, leader + (history[0] - first))

    def _differences(self, op: OperationIr, sites: Sequence[_History]) -> Iterator[Dim]:
        """Sizes that are zero if `op` follows its rule."""
        if isinstance(op, Custom):
            raise TypeError("Nothing says that a custom operation takes symbols.")
        if op.name == "reshape":
            # Axes are split and merged in runs, and each run is a simpler equation than the whole.
            old, new = op.inputs()[0].shape, op.results[0].shape
            for i, j in itertools.product(range(1, len(old) + 1), range(1, len(new) + 1)):
                if _products(sites[:i]) == _products(sites[len(old) :][:j]):
                    yield element_count(old[:i]) - element_count(new[:j])
        expected = make_operation(op.name, op.operands, op.attributes, itertools.count())
        for found, stated in zip(sizes_of(expected), sizes_of(op), strict=True):
            yield found - stated

    def _solve(self, difference: Dim, names: set[str]) -> None:
        """Make `difference` zero. The largest size is the likeliest to follow from the others."""
        for name in sorted(symbols(difference), key=lambda n: (self._latest[n], n), reverse=True):
            rest = self._with(difference, name, 0)
            slope = exact_div(difference - rest, symbol(name))
            if slope is not None and name not in symbols(slope):
                solution = exact_div(-rest, slope)
                if solution is not None:
                    return self._substitute(name, solution)
        return self._fix(symbols(difference) or names)

    def _fix(self, names: frozenset[str] | set[str]) -> None:
        for name in names:
            self._substitute(name, self._latest[name])

    def _substitute(self, name: str, value: Dim) -> None:
        for history, size in self._sizes.items():
            if name in symbols(size):
                self._sizes[history] = self._with(size, name, value)
        del self._sites[name]

    @staticmethod
    def _with(size: Dim, name: str, value: Dim) -> Dim:
        values: dict[str, Dim] = {other: symbol(other) for other in symbols(size)}
        return evaluate(size, values | {name: value})


def _name(size: Expr) -> str | None:
    """The symbol, if `size` is nothing more."""
    name = min(symbols(size))
    return name if size == symbol(name) else None


def _products(histories: Sequence[_History]) -> list[int]:
    return [math.prod(sample) for sample in zip(*histories, strict=True)]
