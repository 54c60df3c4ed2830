"""What lowering knows at a point of a kernel, and the value of a tile's element there."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from tilework.dtypes import DType
from tilework.ir import Dim, evaluate
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr, postorder
from tilework.lower.loops import Builder, Memory, Register
from tilework.lower.memory import Address, load, store
from tilework.lower.placement import Holder, Placement
from tilework.tile import TileTarget, Tiling, ir
from tilework.tile.access import contiguous_axes
from tilework.tile.bounds import Bounds

Offsets: TypeAlias = Mapping[ir.Axis, Expr]
NOWHERE: Offsets = {}
_VECTOR = 16


@dataclass(frozen=True)
class Span:
    """The current tile of an axis."""

    start: Expr
    length: Expr


@dataclass(frozen=True)
class Point:
    """Offsets into the current tiles. One of them may be a ramp, whose active lanes are `mask`."""

    offsets: Offsets = field(default_factory=dict)
    mask: Expr | None = None
    values: dict[ir.Value, Expr] = field(default_factory=dict)
    # Which of its thread's accumulators this is, in a tile that threads hold in registers.
    slot: Expr | None = None

    def at(self, axis: ir.Axis, offset: Expr, mask: Expr | None = None) -> "Point":
        offsets = {**self.offsets, axis: offset}
        return Point(offsets, self.mask if mask is None else mask, dict(self.values))


class Frame(ABC):
    """A subclass says who computes each element of a tile, and where kept tiles are."""

    placement: Placement
    # An axis of up to this many elements is too short to spread work along.
    narrow = 1

    def __init__(self, kernel: ir.Kernel, tiling: Tiling, target: TileTarget) -> None:
        self.tiling, self.target, self.bounds = tiling, target, Bounds(kernel)
        self.code = Builder()
        self.flag = Memory("out_of_range")
        self.buffers: dict[ir.Parameter, Memory] = {}
        self.sizes: dict[str, Expr] = {}
        self.spans: dict[ir.Axis, Span] = {}
        self.registers: dict[ir.Variable, Register] = {}
        # Values that need no computing: scalars, and tiles that are in their homes by now.
        self.ready: dict[ir.Value, Expr | Holder] = {}

    @abstractmethod
    def read(self, holder: Holder, point: Point) -> Expr:
        """The elements at `point` of a kept tile."""

    @abstractmethod
    def fill(self, holder: Holder, value: ir.Value, fixed: Offsets = NOWHERE) -> None:
        """Compute `value` and keep it as `holder`, which lacks the axes that are `fixed`."""

    @abstractmethod
    def store(self, store: ir.Store) -> None: ...

    @abstractmethod
    def reduce(self, reduction: ir.Reduce) -> Expr | Holder:
        """Gives a scalar, or the tile that it has kept."""

    @abstractmethod
    def scan(self, scan: ir.Scan) -> None:
        """Compute it, and keep it."""

    @abstractmethod
    def dot(self, dot: ir.Dot, result: Holder, from_zero: bool) -> None:
        """Add the product to what `result` holds, or to zero."""

    @contextmanager
    def loop(self, loop: ir.Loop) -> Iterator[None]:
        start, stop = map(self.scalar, loop.operands)
        with self.code.loop(start, stop, self.tiling.sizes[loop.axis]) as position:
            self.enter_tile(loop.axis, position)
            yield

    def enter_tile(self, axis: ir.Axis, start: Expr) -> None:
        size, first, stop = self.tiling.sizes[axis], self.scalar(axis.start), self.scalar(axis.stop)
        length = stop - first
        if ex.known(length) == size:
            start = first
        is_even = length.multiple % size == 0
        self.spans[axis] = Span(start, ex.lift(size) if is_even else ex.minimum(stop - start, size))

    def scalar(self, value: ir.Value) -> Expr:
        return self.element(value, Point())

    def size(self, size: Dim) -> Expr:
        return ex.lift(evaluate(size, self.sizes))

    def needed(self, roots: Iterable[ir.Value]) -> list[ir.Value]:
        """All that goes into `roots`, operands first."""
        return postorder(roots, self.ready)

    def element(self, value: ir.Value, point: Point) -> Expr:
        for each in self.needed([value]):
            self.visit(each, point)
        return point.values[value]

    def visit(self, value: ir.Value, point: Point) -> None:
        """Note the element of `value` at `point`, where those of its operands are known."""
        if value not in point.values:
            match self.ready.get(value):
                case Expr() as scalar:
                    point.values[value] = scalar
                case None:
                    point.values[value] = self._compute(value, point)
                case holder:
                    point.values[value] = self.read(holder, point)

    def _compute(self, value: ir.Value, point: Point) -> Expr:
        operands = [point.values[operand] for operand in value.operands]
        match value:
            case ir.Constant(value=number):
                return ex.constant(number, value.dtype)
            case ir.Index(axis=axis):
                return self.spans[axis].start + point.offsets.get(axis, 0)
            case ir.Read(variable=variable) if not variable.axes:
                return self.code.get(self.registers[variable])
            case ir.Read(variable=variable):
                return self.read(variable, point)
            case ir.Load(view=view):
                return self._load(view, value.operands, point)
            case ir.Decoded():
                return operands[0]
            case ir.Lookup(table=table):
                return ex.operation("lookup", value.dtype, *operands, attribute=table)
            case ir.BlockReduce(name=name, group=group, axis=axis):
                x = ex.broadcast(operands[0], point.offsets[axis].lanes)
                return _reduce_blocks(name, x, group)
            case ir.Checked(operands=(_, index), size=size):
                self._flag_strays([(index, size)], point)
                return operands[0]
            case ir.Apply(name="cast"):
                return ex.cast(operands[0], value.dtype)
            case ir.Apply(name="bitcast"):
                return ex.bitcast(operands[0], value.dtype)
            case ir.Apply(name="where"):
                return ex.where(*operands)
            case ir.Apply(name=name):
                return ex.apply(name, *operands)
        raise AssertionError(value)

    def address(self, view: ir.View, index: Iterable[ex.Operand]) -> Address:
        position = view.layout.locate(map(ex.lift, index), self.size)
        return Address(self.buffers[view.buffer], view.dtype, position)

    def check(
        self, view: ir.View, index: Iterable[ir.Value], point: Point
    ) -> tuple[Expr | None, Expr | None]:
        """Flag indices outside `view`. Gives whether to access it at all, and in which lanes."""
        return self._flag_strays(zip(index, view.shape, strict=False), point)

    def _flag_strays(
        self, bounded: Iterable[tuple[ir.Value, Dim]], point: Point
    ) -> tuple[Expr | None, Expr | None]:
        tests = [
            ex.bitcast(self.element(i, point), DType.UINT64)
            < ex.bitcast(self.size(n), DType.UINT64)
            for i, n in bounded
            if not self.bounds.inside(i, n)
        ]
        inside = ex.all_of(tests)
        if inside is None:
            return None, point.mask
        is_vector = inside.lanes > 1
        strays = ~inside & point.mask if is_vector and point.mask is not None else ~inside
        with self.code.when(reduce_lanes("or", strays, strays.lanes)):
            self.code.store(self.flag, 0, 1)
        if not is_vector:
            return inside, point.mask
        return None, inside if point.mask is None else inside & point.mask

    def _load(self, view: ir.View, index: tuple[ir.Value, ...], point: Point) -> Expr:
        guard, mask = self.check(view, index, point)
        address = self.address(view, (point.values[i] for i in index))
        if guard is None:
            return load(self.code, address, mask)
        result = self.code.register(ex.constant(0, view.dtype), address.position.lanes)
        with self.code.when(guard):
            self.code.set(result, load(self.code, address, mask))
        return self.code.get(result)

    def write(self, write: ir.Write, point: Point) -> None:
        guard, mask = self.check(write.view, write.index, point)
        address = self.address(write.view, (point.values[i] for i in write.index))
        with self.code.when(guard):
            store(self.code, address, point.values[write.value], mask)

    @contextmanager
    def guarded(self, store: ir.Store, point: Point) -> Iterator[Point]:
        """The part of `point` at which the store's condition holds."""
        condition = None if store.condition is None else self.element(store.condition, point)
        if condition is None or condition.lanes == 1:
            with self.code.when(condition):
                yield point
        else:
            yield replace(point, mask=condition if point.mask is None else condition & point.mask)

    def busiest_axis(
        self, axes: ir.Axes, accesses: Iterable[ir.Axis | None], needed: Iterable[ir.Value]
    ) -> ir.Axis:
        """The axis along which most accesses are contiguous: these, and the loads in `needed`."""
        votes = Counter(accesses)
        sizes = {axis: self.tiling.sizes.get(axis, math.inf) for axis in axes}
        # A load that is the same all along an axis costs little however it runs.
        spanned = {axis for axis in axes if sizes[axis] > 1}
        loads = (x for x in needed if x not in self.ready and spanned.issubset(x.axes))
        votes.update(contiguous_axes(loads))
        wide = [a for a in axes if sizes[a] > self.narrow] or [a for a in axes if sizes[a] > 1]
        return max(reversed(wide or axes), key=lambda axis: votes[axis])


def _reduce_blocks(name: str, x: Expr, group: int) -> Expr:
    """A maximum goes on to scale its block, so it stays in the lanes of a vector."""
    if name != "maximum" or x.lanes != group or group <= _VECTOR:
        return reduce_lanes(name, x, group)
    return ex.shuffle(reduce_lanes(name, x, group, _VECTOR), [i % _VECTOR for i in range(group)])


def reduce_lanes(name: str, x: Expr, group: int, fewest: int = 1) -> Expr:
    """Reduce each run of `group` lanes, in a fixed order. One run leaves `fewest` lanes."""
    if name == "maximum" and x.dtype.is_float and isinstance(x, ex.Operation) and x.name == "abs":
        # Magnitudes, and NaN above them, are in the order of their bits, which compare faster.
        bits = ex.bitcast(x, ex.unsigned(x.dtype))
        return ex.bitcast(reduce_lanes(name, bits, group, fewest), x.dtype)
    is_whole = group == x.lanes
    while group > 1:
        group //= 2
        if is_whole and group >= fewest:
            x = ex.apply(name, ex.shuffle(x, range(group)), ex.shuffle(x, range(group, 2 * group)))
        else:
            x = ex.apply(name, x, ex.shuffle(x, (lane ^ group for lane in range(x.lanes))))
    return x
