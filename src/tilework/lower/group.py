"""Tiles that a group of threads works on together.

A dot's result stays in registers for as long as each element is used by the thread that holds it.
Threads cooperate on every other kept tile, so those go to shared memory, between barriers.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilework.dtypes import DType
from tilework.errors import CompileError
from tilework.ir import ceil_div
from tilework.lower import expressions as ex
from tilework.lower import group_dot, group_reduce, staging
from tilework.lower.expressions import Expr
from tilework.lower.fragments import Fragments
from tilework.lower.frame import NOWHERE, Frame, Offsets, Point
from tilework.lower.loops import UNROLLED, Memory
from tilework.lower.memory import Address, load, store, store_nibbles
from tilework.lower.placement import Holder, Placement, kept_dtype
from tilework.lower.scratchpad import SharedTile
from tilework.lower.threads import Threads
from tilework.tile import Level, Space, TileTarget, Tiling, ir
from tilework.tile.access import contiguous_axes, contiguous_axis

# Each of their elements draws on other threads' elements.
_COMBINING = ir.Reduce, ir.Scan, ir.Edge, ir.BlockReduce


class GroupFrame(Frame):
    def __init__(
        self, kernel: ir.Kernel, tiling: Tiling, target: TileTarget, threads: Threads
    ) -> None:
        super().__init__(kernel, tiling, target)
        self.threads = threads
        stages = not tiling.splits_depth
        always = ir.Reduce, ir.BlockReduce, ir.Dot
        self.placement = Placement(kernel, tiling.sizes, lambda _: (stages, stages), always, 0)
        dots = [s for s in kernel.statements() if isinstance(s, ir.Dot) and stages]
        self.fragments = {
            axes: Fragments.of(
                [dot for dot in dots if dot.axes == axes], target, tiling, threads.count
            )
            for axes in {dot.axes for dot in dots}
        }
        self.stager = staging.Stager(self)
        self.shared: dict[Holder, SharedTile] = {}
        self._private: dict[Holder, Memory] = {}
        # The buffers in which one thread may meet what another has written.
        loaded = {s.view.buffer for s in kernel.statements() if isinstance(s, ir.Load)}
        stores = [s for s in kernel.statements() if isinstance(s, ir.Store)]
        written = [store.writes[0].view.buffer for store in stores]
        self._contended = {x for x in written if x in loaded or written.count(x) > 1}

    def allocate_shared(self, dtype: DType, elements: int) -> Memory:
        space = self.target.space(Level.GROUP) if self.threads.count > 1 else Space.REGISTER
        return self.code.allocate(dtype, elements, self.target.storage(space))

    def allocate_private(self, dtype: DType, elements: int) -> Memory:
        return self.code.allocate(dtype, elements, self.target.storage(Space.REGISTER))

    def registers_of(self, holder: Holder) -> Memory | None:
        """A thread's own part of a tile, unless another thread needs some of it."""
        if holder not in self._private and holder.axes in self.fragments:
            users = self.placement.kept[holder]
            is_produced = not isinstance(holder, _COMBINING)
            if is_produced and all(self._visits_slots(x, holder) for x in (holder, *users)):
                slots = self.fragments[holder.axes].slots
                self._private[holder] = self.allocate_private(kept_dtype(holder.dtype), slots)
        return self._private.get(holder)

    def _visits_slots(self, user: ir.Statement | Holder, holder: Holder) -> bool:
        if isinstance(user, _COMBINING) or user in self.placement.staged:
            return False
        is_in_pairs = isinstance(user, ir.Store) and _pair_axis(user) is not None
        return not is_in_pairs and getattr(user, "axes", ()) == holder.axes

    def tile(self, holder: Holder) -> SharedTile:
        if holder not in self.shared:
            sizes, blocks = {axis: self.tiling.sizes[axis] for axis in holder.axes}, None
            if isinstance(holder, ir.BlockReduce):
                blocks = holder.axis, holder.group
                sizes[holder.axis] = ceil_div(sizes[holder.axis], holder.group)
            self.shared[holder] = self.padded_tile(kept_dtype(holder.dtype), sizes)
            self.shared[holder].blocks = blocks
        return self.shared[holder]

    def padded_tile(self, dtype: DType, sizes: dict[ir.Axis, int]) -> SharedTile:
        *outer, inner = sizes
        if outer and sizes[inner] % 2 == 0:
            # With a word more in each row, the elements of a column lie in different banks.
            sizes[inner] += max(4 // dtype.alignment, 1)
        return SharedTile(self.allocate_shared(dtype, math.prod(sizes.values())), dtype, sizes)

    def _home(self, holder: Holder, point: Point) -> Address:
        memory = self.registers_of(holder)
        if memory is None:
            return self.tile(holder).address(point.offsets)
        assert point.slot is not None
        return Address(memory, memory.dtype, point.slot)

    def read(self, holder: Holder, point: Point) -> Expr:
        value = load(self.code, self._home(holder, point), None)
        return (
            ex.bitcast(value, holder.dtype)
            if holder.dtype.is_packed
            else ex.cast(value, holder.dtype)
        )

    def keep(self, holder: Holder, point: Point, value: Expr) -> None:
        address = self._home(holder, point)
        store(self.code, address, ex.bitcast(value, address.dtype), None)

    def barrier(self) -> None:
        if self.threads.needs_barriers:
            self.code.barrier()

    @contextmanager
    def fenced(self, is_needed: bool = True) -> Iterator[None]:
        """Around writes to what threads share: its last readers finish, and its next ones wait."""
        if is_needed:
            self.barrier()
        yield
        if is_needed:
            self.barrier()

    def inside(self, point: Point, sizes: Mapping[ir.Axis, int]) -> Expr | None:
        """Whether `point`, whose offsets are below `sizes`, lies in the current tiles."""
        tests = [
            point.offsets[axis] < self.spans[axis].length
            for axis, size in sizes.items()
            if (ex.known(self.spans[axis].length) or 0) < size
        ]
        return ex.all_of(tests)

    def unravel(
        self, element: Expr, counts: Mapping[ir.Axis, Expr | int], steps: Mapping[ir.Axis, int]
    ) -> Point:
        """The point with that row-major number, among `counts` positions that are `steps` apart."""
        offsets = {}
        for axis, count in reversed(list(counts.items())):
            index = element if axis is next(iter(counts)) else element % count
            offsets[axis], element = index * steps.get(axis, 1), element // count
        return Point(offsets)

    @contextmanager
    def spread(
        self, counts: Mapping[ir.Axis, Expr | int], steps: Mapping[ir.Axis, int] | None = None
    ) -> Iterator[Point]:
        """Threads take points in turn, so that neighbours touch neighbours."""
        threads, total = self.threads, math.prod(counts.values(), start=ex.lift(1))
        with self.code.loop(threads.index, total, threads.count, threads.schedule) as element:
            yield self.unravel(element, counts, steps or {})

    @contextmanager
    def slots(self, axes: ir.Axes, is_guarded: bool = True) -> Iterator[Point]:
        """Each thread visits the elements of a dot's result that it holds."""
        fragments = self.fragments[axes]
        with self.code.loop(0, fragments.slots, 1, UNROLLED) as slot:
            offsets = dict(zip(axes, fragments.locate(self.threads.index, slot), strict=True))
            point, extents = Point(offsets, slot=slot), map(fragments.extent, (0, 1))
            inside = self.inside(point, dict(zip(axes, extents, strict=True)))
            with self.code.when(inside if is_guarded else None):
                yield point

    def ordered(
        self, axes: ir.Axes, roots: Sequence[ir.Value], written: Sequence[ir.Axis | None] = ()
    ) -> ir.Axes:
        """`axes`, ending with the one along which global memory is contiguous."""
        last = axes and self.busiest_axis(axes, written, self.needed(roots))
        return tuple(sorted(axes, key=lambda axis: axis is last))

    @contextmanager
    def _elements(
        self,
        axes: ir.Axes,
        roots: Sequence[ir.Value],
        written: Sequence[ir.Axis | None] = (),
        pairs: ir.Axis | None = None,
    ) -> Iterator[Point]:
        if axes in self.fragments and pairs is None:
            with self.slots(axes) as point:
                yield point
            return
        axes = self.ordered(axes, roots, written)
        # Dividing by a constant is cheap, so inner axes count their whole tiles and then test.
        sizes = {axis: self.tiling.sizes[axis] for axis in axes[1:] if axis in self.tiling.sizes}
        counts: dict[ir.Axis, Expr | int] = {a: sizes.get(a, self.spans[a].length) for a in axes}
        if pairs:
            counts[pairs] = (counts[pairs] + 1) // 2
        with (
            self.spread(counts, {pairs: 2} if pairs else {}) as point,
            self.code.when(self.inside(point, sizes)),
        ):
            yield point

    def fill(self, holder: Holder, value: ir.Value, fixed: Offsets = NOWHERE) -> None:
        if isinstance(holder, ir.BlockReduce):
            group_reduce.reduce_blocks(self, holder)
        elif isinstance(holder, ir.Value) and holder in self.placement.staged:
            self.stager.stage(holder)
        else:
            is_shared = self.registers_of(holder) is None
            # A scalar may go to every register, even to those that overhang the tile.
            is_uniform = not is_shared and not value.axes
            points = (
                self.slots(holder.axes, False)
                if is_uniform
                else self._elements(holder.axes, [value])
            )
            with self.fenced(is_shared), points as point:
                source = replace(point, offsets={**point.offsets, **fixed})
                self.keep(holder, point, self.element(value, source))

    def store(self, store: ir.Store) -> None:
        written, pairs = list(contiguous_axes([store])), _pair_axis(store)
        with (
            self.fenced(store.writes[0].view.buffer in self._contended),
            self._elements(store.axes, store.operands, written, pairs) as point,
        ):
            for operand in store.operands:
                self.element(operand, point)
            with self.guarded(store, point):
                for write in store.writes:
                    if pairs is None:
                        self.write(write, point)
                    else:
                        self._write_pair(write, point, pairs)

    def _write_pair(self, write: ir.Write, first: Point, axis: ir.Axis) -> None:
        """Two 4-bit elements share a byte, so one thread writes both."""
        code, is_packed = self.code, write.view.dtype.is_packed
        second = Point({**first.offsets, axis: first.offsets[axis] + 1})
        high = code.register(ex.constant(0, write.view.dtype))
        with code.when(second.offsets[axis] < self.spans[axis].length):
            for operand in (*write.index, write.value):
                self.element(operand, second)
            if is_packed:
                code.set(high, second.values[write.value])
            else:
                self.write(write, second)
        if not is_packed:
            self.write(write, first)
            return
        guard, _ = self.check(write.view, write.index, first)
        address = self.address(write.view, (first.values[i] for i in write.index))
        with code.when(guard):
            store_nibbles(code, address, first.values[write.value], code.get(high), None)

    def reduce(self, reduction: ir.Reduce) -> Expr | Holder:
        return group_reduce.reduce_axis(self, reduction)

    def scan(self, scan: ir.Scan) -> None:
        """Runs double in length: the second half of each takes in the last element of the first."""
        axis, axes = scan.axis, scan.axes
        with self.fenced(), self._elements(axes, scan.operands) as point:
            self.keep(scan, point, self.element(scan.operands[0], point))
        with self.code.loop(0, (self.tiling.sizes[axis] - 1).bit_length()) as level:
            with self._elements(axes, ()) as point:
                run = point.offsets[axis] >> level
                with self.code.when(ex.equal(run & 1, 1)):
                    earlier = self.read(scan, point.at(axis, (run << level) - 1))
                    self.keep(scan, point, ex.apply(scan.name, earlier, self.read(scan, point)))
            self.barrier()

    def dot(self, dot: ir.Dot, result: Holder, from_zero: bool) -> None:
        driver = group_reduce.split_dot if self.tiling.splits_depth else group_dot.lower_dot
        driver(self, dot, result, from_zero)

    @contextmanager
    def loop(self, loop: ir.Loop) -> Iterator[None]:
        with self.stager.pipeline(loop) as advance, super().loop(loop):
            advance()
            yield


def _pair_axis(store: ir.Store) -> ir.Axis | None:
    """The axis along which a store's 4-bit elements share bytes, if it has any."""
    for write in store.writes:
        if write.view.dtype.is_packed:
            axis = contiguous_axis(write.view, write.index)
            if axis is None:
                raise CompileError(f"A kernel must write {write.view.dtype} elements in runs.")
            return axis
    return None
