"""The arithmetic and the memory traffic of a kernel, counted from its tile IR."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tilework.dtypes import DType, storage_bytes
from tilework.ir import Dim, element_count, is_tame, symbol, symbols
from tilework.lower.expressions import postorder
from tilework.runtime.program import Cost
from tilework.tile import ir

# Starts the symbols that stand for a loop's position, which cancel out of `stop - start`.
_POSITION = "_position"


def count_cost(kernel: ir.Kernel, launches: int) -> Cost:
    """Indexing, casts and decoding are free, and a maths function is one operation."""
    decoded: list[ir.Value] = [x for x in kernel.statements() if isinstance(x, ir.Decoded)]
    counter = _Counter(free=set(postorder(decoded)))
    counter.visit(kernel.body, kernel.grid)
    traffic = tuple(
        (storage_bytes(view.dtype, view.shape), storage_bytes(view.dtype, (count,)))
        for (view, _), count in counter.accesses.items()
    )
    operations, is_complete = counter.operations, counter.is_complete
    return Cost(kernel.name, launches, operations, traffic, is_complete, counter.factors)


class _Counter:
    def __init__(self, free: set[ir.Value]) -> None:
        self._free = free
        self.operations: Dim = 0
        # By the view, and by whether it is written, the number of elements.
        self.accesses = defaultdict[tuple[ir.View, bool], Dim](int)
        self.is_complete = True
        self.factors = DType.FP32
        self._bounds: dict[ir.Value, list[Dim]] = {}

    def visit(self, body: Sequence[ir.Statement], loops: ir.Axes) -> None:
        for statement in body:
            match statement:
                case ir.Loop(axis=axis, body=inner):
                    self.visit(inner, (*loops, axis))
                case ir.When(body=inner):
                    self.visit(inner, loops)
                case ir.Load(view=view):
                    self.accesses[view, False] += self._count(loops, statement.axes)
                case ir.Store(writes=writes):
                    for write in writes:
                        self.accesses[write.view, True] += self._count(loops, statement.axes)
                case ir.Dot(axis=axis, operands=(rows, *_)):
                    if isinstance(rows, ir.Decoded) or rows.dtype.is_integer:
                        self.factors = DType.INT8
                    elif rows.dtype.bits <= 16:
                        self.factors = DType.BF16 if rows.dtype is DType.BF16 else DType.FP16
                    self.operations += 2 * self._count(loops, (*statement.axes, axis))
                case ir.Reduce(operands=(operand, *_)):
                    self.operations += self._count(loops, operand.axes)
                case ir.Apply(name=name) if (
                    name not in ("cast", "bitcast") and statement not in self._free
                ):
                    if not all(map(self._upper_bounds, statement.operands)):
                        self.operations += self._count(loops, statement.axes)

    def _count(self, loops: ir.Axes, axes: Iterable[ir.Axis]) -> Dim:
        """What does not vary along a tile's axis is counted once, however often it is redone."""
        return element_count(map(self._extent, {*axes, *(x for x in loops if x.size == 1)}))

    def _extent(self, axis: ir.Axis) -> Dim:
        starts = [*self._upper_bounds(axis.start), 0]
        for start in starts:
            for stop in self._upper_bounds(axis.stop):
                extent = stop - start
                if not any(name.startswith(_POSITION) for name in symbols(extent)):
                    return max(extent, 0) if isinstance(extent, int) else extent
        self.is_complete = False
        return 1

    def _upper_bounds(self, value: ir.Value) -> list[Dim]:
        """Sizes that a value is at most. There are none if it depends on data."""
        if value not in self._bounds:
            self._bounds[value] = self._derive(value)[:2] if value.dtype is ir.INDEX else []
        return self._bounds[value]

    def _derive(self, value: ir.Value) -> list[Dim]:
        match value:
            case ir.Constant(value=number):
                return [int(number)]
            case ir.Size(symbol=name):
                return [symbol(name)]
            case ir.Index(axis=axis):
                return [symbol(f"{_POSITION}{abs(axis.order)}")]
            case ir.Apply(name=name, operands=operands):
                match name, [self._upper_bounds(x) for x in operands]:
                    case "minimum", [first, second]:
                        return sorted(first + second, key=lambda x: -len(symbols(x)))
                    case "add", [first, second]:
                        return [a + b for a in first for b in second]
                    case "subtract", [first, second]:
                        return [a - b for a in first for b in second]
                    case "multiply", [first, second]:
                        return [*filter(is_tame, (a * b for a in first for b in second))]
                    case "floor_divide", [first, [int(divisor)]] if divisor > 0:
                        return [a // divisor for a in first]
                    case _, bounds if all(bounds):
                        return [symbol(f"{_POSITION}_{id(value)}")]
        return []
