"""Tiles that belong to one thread, which takes their elements a vector at a time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from tilework.dtypes import DType
from tilework.errors import CompileError
from tilework.ir import round_up
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import NOWHERE, Frame, Offsets, Point, reduce_lanes
from tilework.lower.instructions import DotPlan, plan_dot
from tilework.lower.loops import Memory
from tilework.lower.memory import Address, is_uncached, load, store
from tilework.lower.placement import Holder, Placement, kept_dtype
from tilework.lower.transpose import across_lines
from tilework.lower.vector_dot import RegisterBlocking
from tilework.tile import Space, TileTarget, Tiling, ir
from tilework.tile.access import Access, contiguous_axes, contiguous_axis, main_axes, plain_accesses
from tilework.tile.dot_tiling import link_axis
from tilework.tile.tiling import STREAMS

# The same on every instruction set, which splits vectors as it must, so all reduce in one order.
_LANES = 16
# Rows of kept tiles are padded to this many elements, so a vector or a block never overhangs one.
_ROW_ALIGNMENT = 64
# A larger tile would not fit in a core's caches, where recomputing it is cheaper than keeping it.
_LARGEST_KEPT = 1 << 18
_CACHE_LINE = 64
# In bytes, how far ahead of a lone run of memory its prefetches are.
_STREAM_AHEAD = 16 << 10
_UNROLLED = 4
_MANY_ROOTS = 9
_LONG, _SHORT_FORMULA = 512, 48


class VectorFrame(Frame):
    narrow = 4

    def __init__(self, kernel: ir.Kernel, tiling: Tiling, target: TileTarget) -> None:
        super().__init__(kernel, tiling, target)
        self.plans: dict[ir.Dot, DotPlan] = {}
        self._statements = list(kernel.statements())
        self.link = link_axis(kernel)
        self.positions = {statement: i for i, statement in enumerate(self._statements)}
        self._memories: dict[Holder, Memory] = {}
        self._accesses = main_axes(kernel, self.bounds)
        self._row_alignment = math.lcm(_ROW_ALIGNMENT, *kernel.block_groups())
        self.loaded: set[ir.Load] = set()
        self._turned = dict(self._find_turned(kernel))
        self.placement = Placement(
            kernel, tiling.sizes, self._plan, (ir.Reduce, ir.Dot), _LARGEST_KEPT, self._turned
        )

    def _find_turned(self, kernel: ir.Kernel) -> Iterator[tuple[Holder, ir.Axis]]:
        """The loads that run across the kernel's vectors, each with its own axis.

        They are transposed into kept tiles, which beats gathering.
        """
        statements, sizes = list(kernel.statements()), self.tiling.sizes
        if any(isinstance(x, ir.Dot) for x in statements):
            return
        for x in statements:
            if isinstance(x, ir.Load) and (own := contiguous_axis(x.view, x.operands)):
                pair = {own, self.busiest_axis(x.axes, self._accesses, ())}
                elements = math.prod(sizes.get(axis, math.inf) for axis in x.axes)
                is_square = len(pair) == 2 and all(sizes.get(a, 0) >= _LANES for a in pair)
                if is_square and elements <= _LARGEST_KEPT and x.dtype.bits >= 8:
                    yield x, own

    def _plan(self, dot: ir.Dot) -> tuple[bool, bool]:
        plan = self.plans[dot] = plan_dot(dot, self.target, self.tiling, self.bounds)
        return plan.keeps_lhs, False

    def accesses_after(self, dot: ir.Dot) -> list[Access]:
        """For each buffer, a later access along the dot's columns, at an index of plain sums."""
        found: dict[ir.Parameter, Access] = {}
        for view, index in plain_accesses(self._statements[self.positions[dot] :]):
            is_known = all(
                isinstance(i, ir.Index | ir.Apply | ir.Constant) for i in self.needed(index)
            )
            if is_known and ir.merge_axes(i.axes for i in index) == dot.axes:
                found.setdefault(view.buffer, (view, index))
        return list(found.values())

    def strips(self, dot: ir.Dot) -> Iterator[tuple[Access, ir.Axis, ir.Axis]]:
        """The accesses around a dot that take a part of each row, as one head of several does.

        Each comes with the axis that crosses the rows, and the one along them.
        """
        for view, index in plain_accesses(self._statements):
            along, axes = contiguous_axis(view, index), ir.merge_axes(i.axes for i in index)
            if along in (*dot.axes, dot.axis) and along.whole and len(axes) == 2:
                is_whole_row = index[-2:][0].axes and view.shape[-1] == self.bounds.length(along)
                if not is_whole_row:
                    yield (view, index), axes[axes[0] is along], along

    def order(self, holder: Holder) -> ir.Axes:
        """The axes of a kept tile, from outermost to innermost."""
        dot = self.placement.staged.get(holder) if isinstance(holder, ir.Value) else None
        if not self.plans:
            last = self.busiest_axis(holder.axes, self._accesses, ())
            own = self._turned.get(holder)
            return tuple(sorted(holder.axes, key=lambda axis: (axis is last, axis is own)))
        return holder.axes if dot is None else (dot.axes[0], dot.axis)

    def vectors(self, axis: ir.Axis, lanes: int) -> Iterator[tuple[Expr, Expr | None]]:
        """The offset and the mask of each vector in a tile: whole ones, and then the rest."""
        code, length = self.code, self.spans[axis].length
        rest = length % lanes
        whole = length if ex.known(rest) == 0 else length // lanes * lanes
        if ex.known(whole) != 0:
            with code.loop(0, whole, lanes) as offset:
                yield offset, None
        if ex.known(rest) != 0:
            mask = ex.constant(tuple(range(lanes)), DType.INT32) < ex.cast(rest, DType.INT32)
            with code.when(rest > 0):
                yield whole, mask

    def prefetch(self, x: ir.Load, point: Point, beyond: int = 0) -> None:
        """Fetch the lines that `x` takes at `point`, or those `beyond` them by so many bytes."""
        address = self.address(x.view, (self.element(i, point) for i in x.operands))
        if address.first is not None:
            start = x.dtype.nbytes(address.first) + beyond
            for line in range(0, x.dtype.nbytes(address.position.lanes), _CACHE_LINE):
                self.code.effect("prefetch", address.memory, start + line)

    def home(self, holder: Holder, point: Point) -> Address:
        """Where the elements at `point` of a kept tile are."""
        axes = self.order(holder)
        sizes = [self.tiling.sizes[axis] for axis in axes]
        sizes[-1] = round_up(sizes[-1], self._row_alignment)
        if holder in self._turned:
            sizes[-2] = round_up(sizes[-2], _LANES)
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

    def fill(self, holder: Holder, value: ir.Value, fixed: Offsets = NOWHERE) -> None:
        axes = self.order(holder)
        if holder in self._turned:
            self._turn(value, axes)
            return
        for point in _Nest(self, [value], axes, axes[-1:] * 2).visit(axes, Point(fixed)):
            self.keep(holder, point, point.values[value])

    def _turn(self, x: ir.Value, axes: ir.Axes) -> None:
        *others, own, across = axes
        shape, longest = (self.spans[across].length, self.spans[own].length), self.tiling.sizes[own]
        dtype = DType.UINT8 if x.dtype is DType.BOOL else x.dtype

        def line(outer: Point, i: Expr) -> Iterator[tuple[Expr, Expr]]:
            for start, mask in self.vectors(own, _LANES):
                point = outer.at(across, i).at(own, ex.ramp(start, 1, _LANES), mask)
                yield start, ex.broadcast(ex.convert(self.element(x, point), dtype), _LANES)

        for outer in _Nest(self, [], ()).visit(tuple(others), Point()):
            lines = partial(line, outer)
            for i, offset, vector in across_lines(self.code, lines, shape, longest, dtype, _LANES):
                address = self.home(x, outer.at(across, i).at(own, offset))
                self.code.store(address.memory, address.offset, vector)

    def store(self, store: ir.Store) -> None:
        nest = _Nest(self, store.operands, store.axes, list(contiguous_axes([store])))
        for point in nest.visit(store.axes, Point()):
            with self.guarded(store, point) as wanted:
                for write in store.writes:
                    self.write(write, wanted)

    def reduce(self, reduction: ir.Reduce) -> Expr | Holder:
        code, name, (x,) = self.code, reduction.name, reduction.operands
        nest = _Nest(self, [x], ir.merge_axes([x.axes, (reduction.axis,)]))
        is_across_lanes = nest.vector_axis is reduction.axis
        if not is_across_lanes and not reduction.axis.whole:
            nest.ahead = dict.fromkeys(nest.loads, reduction.axis)
        if is_across_lanes and x.dtype.is_float and name in ("add", "multiply"):
            nest.lanes = min(nest.lanes, _LANES)
        elif nest.is_streaming:
            # The order does not matter, so several chains hide each other's latency.
            nest.lanes = _ROW_ALIGNMENT
        identity = ex.constant(ir.identity(name, x.dtype), x.dtype)
        rows = self.tiling.sizes[reduction.axes[0]] if len(reduction.axes) == 1 else 0
        # Between dots rows are short, and crossing the lanes of each would take most of the time.
        lines = None
        if self.plans and is_across_lanes and rows >= nest.lanes == _LANES:
            storage = self.target.storage(Space.REGISTER)
            lines = code.allocate(x.dtype, round_up(rows, _LANES) * _LANES, storage)
        pitch = x.dtype.alignment * _LANES
        is_long = is_across_lanes and nest.is_streaming and not self.plans
        if in_fours := is_long and nest.lanes == _LANES and rows >= STREAMS:
            nest.lone_stream = None
        for outers in self._rows(nest, reduction, in_fours):
            totals = [code.register(identity, nest.lanes) for _ in outers]
            for step in nest.steps(reduction.axis):
                for outer, total in zip(outers, totals, strict=True):
                    (point,) = nest.visit((), outer.at(reduction.axis, *step))
                    term = point.values[x]
                    if is_across_lanes and point.mask is not None:
                        term = ex.where(point.mask, term, identity)
                    code.set(total, ex.apply(name, code.get(total), term))
            for outer, total in zip(outers, totals, strict=True):
                if lines:
                    code.store(lines, outer.offsets[reduction.axes[0]] * pitch, code.get(total))
                    continue
                result = reduce_lanes(name, code.get(total), nest.lanes if is_across_lanes else 1)
                if reduction.axes:
                    self.keep(reduction, outer, result)
        if lines:
            with code.loop(0, self.spans[reduction.axes[0]].length, _LANES) as row:
                square = [
                    code.load(lines, (row + i) * pitch, x.dtype, _LANES) for i in range(_LANES)
                ]
                point = Point({reduction.axes[0]: ex.ramp(row, 1, _LANES)})
                self.keep(reduction, point, _reduce_each(name, square))
        return reduction if reduction.axes else result

    def _rows(self, nest: "_Nest", reduction: ir.Reduce, in_fours: bool) -> Iterator[list[Point]]:
        """The rows that are reduced together, which hides the latency of sums and of memory."""
        if not in_fours:
            yield from ([point] for point in nest.visit(reduction.axes, Point()))
            return
        (axis,), (start,) = reduction.axes, nest.visit((), Point())
        length = self.spans[axis].length
        with self.code.loop(0, length, STREAMS) as first:
            rows = [ex.minimum(first + i, length - 1) for i in range(STREAMS)]
            yield [point for row in rows for point in nest.visit((), start.at(axis, row))]

    def scan(self, scan: ir.Scan) -> None:
        code, name, axes = self.code, scan.name, self.order(scan)
        nest = _Nest(self, scan.operands, axes, axes[-1:] * 2)
        lanes = nest.lanes = min(nest.lanes, _LANES)
        start = ir.identity(name, scan.dtype, keeps_signs=True)
        identity = ex.broadcast(ex.constant(start, scan.dtype), lanes)
        levels = lanes.bit_length() - 1 if nest.vector_axis is scan.axis else 0
        for outer in nest.visit(tuple(axis for axis in axes if axis is not scan.axis), Point()):
            carry = code.register(identity, lanes)
            for point in nest.visit((scan.axis,), outer):
                x = ex.broadcast(point.values[scan.operands[0]], lanes)
                for distance in (1 << level for level in range(levels)):
                    earlier = ex.shuffle(identity, range(lanes - distance, 2 * lanes - distance), x)
                    x = ex.apply(name, earlier, x)
                x = ex.apply(name, code.get(carry), x)
                self.keep(scan, point, x)
                code.set(carry, ex.shuffle(x, [lanes - 1] * lanes) if levels else x)

    def dot(self, dot: ir.Dot, result: Holder, from_zero: bool) -> None:
        RegisterBlocking(self, dot, result, from_zero).run()


class _Nest:
    """Computes `roots` at each point that it visits. A value stays out of the loops that it can."""

    def __init__(
        self,
        frame: VectorFrame,
        roots: Sequence[ir.Value],
        axes: ir.Axes,
        written: Sequence[ir.Axis | None] = (),
    ) -> None:
        self._frame = frame
        self._needed = frame.needed(roots)
        # One result after another would keep all that they share in registers.
        self._keeps_order = len(roots) > _MANY_ROOTS
        if self._keeps_order:
            self._needed.sort(key=frame.positions.__getitem__)
        self._is_packed = any(root.dtype.is_packed for root in roots)
        # Whether it does little to each element of long runs of memory, and so gains from width.
        self.is_streaming = False
        self.vector_axis, self.lanes = self._choose_vector(axes, written)
        self.loads = [x for x in self._needed if isinstance(x, ir.Load) and x not in frame.ready]
        # The axis along whose next tile each load is fetched ahead. A row that is read again is in
        # the cache, which leaves memory idle.
        self.ahead = {
            x: x.axes[0]
            for x in self.loads
            if x in frame.loaded and len(x.axes) > 1 and not x.axes[0].whole
        }
        frame.loaded.update(self.loads)
        # A processor follows several runs of memory at its full rate, but not one alone.
        vast = [x for x in self.loads if is_uncached(x.view)]
        self.lone_stream = vast[0] if self.is_streaming and len(vast) == 1 else None

    def _choose_vector(
        self, axes: ir.Axes, written: Sequence[ir.Axis | None]
    ) -> tuple[ir.Axis | None, int]:
        frame = self._frame
        blocks = {(v.axis, v.group) for v in self._needed if isinstance(v, ir.BlockReduce)}
        if blocks:
            axis, group = max(blocks, key=lambda block: block[1])
            if any(along is not axis or n.bit_count() > 1 for along, n in blocks):
                raise CompileError(
                    f"This target cannot encode blocks of {group} elements here. "
                    "Use a power of two, along one axis."
                )
            return axis, max(group, _LANES)
        holders = (x.variable if isinstance(x, ir.Read) else x for x in self._needed)
        wide = {axis for axis in axes if frame.tiling.sizes.get(axis) != 1}
        kept = [
            frame.order(holder)[-1]
            for holder in holders
            if holder in frame.placement.kept and (frame.plans or wide <= set(holder.axes))
        ]
        if not wide and not self._is_packed:
            return None, 1
        axis = frame.busiest_axis(axes, [*written, *kept], self._needed)
        accesses = {*written, *kept, *contiguous_axes(x for x in self._needed if axis in x.axes)}
        self.is_streaming = (
            accesses == {axis}
            and frame.tiling.sizes.get(axis, 0) >= _LONG
            and len(self._needed) < _SHORT_FORMULA
        )
        # Indices become no vectors, but all else must fit in a register.
        data = [x for x in self._needed if axis in x.axes and not _is_position(x)]
        widest = max((x.dtype.alignment for x in data), default=8)
        if widest <= 4 and any(getattr(x, "name", None) in ir.POLYNOMIALS for x in data):
            # Independent polynomials hide each other's latency.
            widest = 1
        return axis, max(_ROW_ALIGNMENT // widest, _LANES) if self.is_streaming else _LANES

    def visit(self, axes: ir.Axes, point: Point) -> Iterator[Point]:
        """Loop over `axes`. A ragged vector loop gives two points: whole vectors, then the rest."""
        for value in self._needed:
            if all(axis in point.offsets for axis in value.axes):
                is_new = value not in point.values
                self._frame.visit(value, point)
                if self._keeps_order and is_new and isinstance(value, ir.Apply):
                    self._compute_here(value, point)
        if not axes:
            self._prefetch(point)
            yield point
            return
        outermost, *others = sorted(axes, key=lambda axis: axis is self.vector_axis)
        for step in self.steps(outermost):
            yield from self.visit(tuple(others), point.at(outermost, *step))

    def _compute_here(self, value: ir.Apply, point: Point) -> None:
        """Arithmetic is otherwise emitted where a statement needs it, after all the loads."""
        code, x = self._frame.code, point.values[value]
        if x.dtype.is_float and x.lanes > 1:
            point.values[value] = code.get(code.register(x, x.lanes))

    def _prefetch(self, point: Point) -> None:
        frame = self._frame
        for x in self.loads:
            if x not in point.values or point.mask is not None or not _is_direct(x):
                continue
            if (axis := self.ahead.get(x)) and axis in x.axes:
                offset = point.offsets[axis] + frame.tiling.sizes[axis]
                frame.prefetch(x, Point({**point.offsets, axis: offset}))
            elif x is self.lone_stream:
                frame.prefetch(x, point, _STREAM_AHEAD)

    def steps(self, axis: ir.Axis) -> Iterator[tuple[Expr, Expr | None]]:
        """The offsets of each turn of a loop over `axis`, and their mask."""
        code, length, lanes = self._frame.code, self._frame.spans[axis].length, self.lanes
        if axis is not self.vector_axis:
            with code.loop(0, length) as offset:
                yield offset, None
            return
        if self._frame.plans and axis.whole and ex.known(length % (_UNROLLED * lanes)) == 0:
            # Between dots, a row is a few vectors with little to do, less than its loop would cost.
            with code.loop(0, length, _UNROLLED * lanes) as offset:
                for i in range(_UNROLLED):
                    yield ex.ramp(offset + i * lanes, 1, lanes), None
            return
        for offset, mask in self._frame.vectors(axis, lanes):
            yield ex.ramp(offset, 1, lanes), mask


def _reduce_each(name: str, vectors: list[Expr]) -> Expr:
    """Lane i is the reduction of vector i of a square, in the order that `reduce_lanes` takes."""
    lanes = half = len(vectors)
    while half := half // 2:
        halves = [[i for i in range(2 * lanes) if i // half % 2 == side] for side in (0, 1)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [ex.apply(name, *(ex.shuffle(a, each, b) for each in halves)) for a, b in pairs]
    return vectors[0]


def _is_direct(load: ir.Load) -> bool:
    """Whether its index comes from no other tile in memory."""
    return all(
        not x.axes or isinstance(x, ir.Index | ir.Apply) for x in ex.postorder(load.operands)
    )


def _is_position(value: ir.Value) -> bool:
    is_arithmetic = isinstance(value, ir.Apply) and value.name != "cast"
    return value.dtype is ir.INDEX and (is_arithmetic or isinstance(value, ir.Index))
