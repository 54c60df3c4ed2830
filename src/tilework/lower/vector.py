"""Tiles that belong to one thread, which takes their elements a vector at a time."""

import math
from collections.abc import Iterable, Iterator, Sequence

from tilework.dtypes import DType
from tilework.errors import CompileError
from tilework.ir import round_up
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Frame, Point, contiguous_axis, reduce_lanes
from tilework.lower.instructions import DotPlan, plan_dot
from tilework.lower.loops import Memory
from tilework.lower.memory import Address, load, store
from tilework.lower.placement import Holder, Placement, kept_dtype
from tilework.lower.vector_dot import RegisterBlocking
from tilework.tile import Space, TileTarget, Tiling, ir

# The same on every instruction set, which splits vectors as it must, so all reduce in one order.
_LANES = 16
# Rows of kept tiles are padded to this many elements, so a vector or a block never overhangs one.
_ROW_ALIGNMENT = 64
# A larger tile would not fit in a core's caches, where recomputing it is cheaper than keeping it.
_LARGEST_KEPT = 1 << 18


class VectorFrame(Frame):
    def __init__(self, kernel: ir.Kernel, tiling: Tiling, target: TileTarget) -> None:
        super().__init__(kernel, tiling, target)
        self.plans: dict[ir.Dot, DotPlan] = {}
        self.placement = Placement(
            kernel, tiling.sizes, self._plan, (ir.Reduce, ir.Dot), _LARGEST_KEPT
        )
        self._memories: dict[Holder, Memory] = {}

    def _plan(self, dot: ir.Dot) -> tuple[bool, bool]:
        plan = self.plans[dot] = plan_dot(dot, self.target, self.tiling, self.bounds)
        return plan.lhs is None, plan.rhs is None

    def order(self, holder: Holder) -> ir.Axes:
        """The axes of a kept tile, from outermost to innermost."""
        dot = self.placement.staged.get(holder) if isinstance(holder, ir.Value) else None
        if dot is None:
            return holder.axes
        return (dot.axes[0], dot.axis) if holder is dot.operands[0] else (dot.axis, dot.axes[1])

    def home(self, holder: Holder, point: Point) -> Address:
        """Where the elements at `point` of a kept tile are."""
        axes = self.order(holder)
        sizes = [self.tiling.sizes[axis] for axis in axes]
        sizes[-1] = round_up(sizes[-1], _ROW_ALIGNMENT)
        dtype = kept_dtype(holder.dtype)
        if holder not in self._memories:
            storage = self.target.storage(Space.REGISTER)
            self._memories[holder] = self.code.allocate(dtype, math.prod(sizes), storage)
        position: Expr = ex.constant(0)
        for axis, size in zip(axes, sizes, strict=True):
            position = position * size + point.offsets[axis]
        return Address(self._memories[holder], dtype, position)

    def read(self, holder: Holder, point: Point) -> Expr:
        address = self.home(holder, point)
        mask = point.mask if address.first is None else None
        return ex.bitcast(load(self.code, address, mask), holder.dtype)

    def keep(self, holder: Holder, point: Point, value: Expr) -> None:
        address = self.home(holder, point)
        mask = point.mask if address.first is None else None
        store(self.code, address, ex.bitcast(value, address.dtype), mask)

    def fill(self, holder: Holder, value: ir.Value) -> None:
        axes = self.order(holder)
        for point in _Nest(self, [value], axes, axes[-1:] * 2).visit(axes, Point()):
            self.keep(holder, point, point.values[value])

    def store(self, store: ir.Store) -> None:
        written = [contiguous_axis(write.view, write.index) for write in store.writes] * 2
        for point in _Nest(self, store.operands, store.axes, written).visit(store.axes, Point()):
            for write in store.writes:
                self.write(write, point)

    def reduce(self, reduction: ir.Reduce) -> Expr | Holder:
        code, name, (x,) = self.code, reduction.name, reduction.operands
        nest = _Nest(self, [x], ir.merge_axes([x.axes, (reduction.axis,)]))
        identity = ex.constant(ir.identity(name, x.dtype), x.dtype)
        is_across_lanes = nest.vector_axis is reduction.axis
        for outer in nest.visit(reduction.axes, Point()):
            total = code.register(identity, nest.lanes)
            for point in nest.visit((reduction.axis,), outer):
                term = point.values[x]
                if is_across_lanes and point.mask is not None:
                    term = ex.where(point.mask, term, identity)
                code.set(total, ex.apply(name, code.get(total), term))
            result = reduce_lanes(name, code.get(total), nest.lanes if is_across_lanes else 1)
            if reduction.axes:
                self.keep(reduction, outer, result)
        return reduction if reduction.axes else result

    def dot(self, dot: ir.Dot, result: Holder, from_zero: bool) -> None:
        RegisterBlocking(self, dot, result, from_zero).run()


class _Nest:
    """Computes `roots` at each point that it visits. A value stays out of the loops that it can."""

    def __init__(
        self,
        frame: VectorFrame,
        roots: Iterable[ir.Value],
        axes: ir.Axes,
        written: Sequence[ir.Axis | None] = (),
    ) -> None:
        self._frame = frame
        self._needed = frame.needed(roots)
        self.vector_axis, self.lanes = self._choose_vector(axes, written)

    def _choose_vector(
        self, axes: ir.Axes, written: Sequence[ir.Axis | None]
    ) -> tuple[ir.Axis | None, int]:
        frame = self._frame
        blocks = {(v.axis, v.group) for v in self._needed if isinstance(v, ir.BlockReduce)}
        if blocks:
            axis, group = max(blocks, key=lambda block: block[1])
            if any(along is not axis or _ROW_ALIGNMENT % n for along, n in blocks):
                raise CompileError(f"This target cannot encode blocks of {group} elements here.")
            return axis, max(group, _LANES)
        holders = (x.variable if isinstance(x, ir.Read) else x for x in self._needed)
        kept = [frame.order(holder)[-1] for holder in holders if holder in frame.placement.kept]
        return (
            (frame.busiest_axis(axes, [*written, *kept], self._needed), _LANES)
            if axes
            else (None, 1)
        )

    def visit(self, axes: ir.Axes, point: Point) -> Iterator[Point]:
        """Loop over `axes`. A ragged vector loop gives two points: whole vectors, then the rest."""
        for value in self._needed:
            if all(axis in point.offsets for axis in value.axes):
                self._frame.visit(value, point)
        if not axes:
            yield point
            return
        outermost, *others = sorted(axes, key=lambda axis: axis is self.vector_axis)
        for inner in self._step(outermost, point):
            yield from self.visit(tuple(others), inner)

    def _step(self, axis: ir.Axis, point: Point) -> Iterator[Point]:
        code, length, lanes = self._frame.code, self._frame.spans[axis].length, self.lanes
        if axis is not self.vector_axis:
            with code.loop(0, length) as offset:
                yield point.at(axis, offset)
            return
        rest = length % lanes
        whole = length if ex.known(rest) == 0 else length // lanes * lanes
        if ex.known(whole) != 0:
            with code.loop(0, whole, lanes) as offset:
                yield point.at(axis, ex.ramp(offset, 1, lanes))
        if ex.known(rest) != 0:
            mask = ex.constant(tuple(range(lanes)), DType.INT32) < ex.cast(rest, DType.INT32)
            with code.when(rest > 0):
                yield point.at(axis, ex.ramp(whole, 1, lanes), mask)
