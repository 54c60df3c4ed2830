"""Brings a dot's factors into shared memory: element by element, or by pipelined copies."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tilework.dtypes import DType
from tilework.ir import exact_div, round_up
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr, postorder
from tilework.lower.fragments import factors
from tilework.lower.frame import Point
from tilework.lower.instructions import is_safe
from tilework.lower.loops import CHUNK_BYTES, CHUNK_ROWS, Copy
from tilework.lower.placement import kept_dtype
from tilework.lower.scratchpad import SharedTile
from tilework.tile import ir
from tilework.tile.dot_tiling import runs_along

if TYPE_CHECKING:
    from tilework.lower.group import GroupFrame


class Stager:
    def __init__(self, frame: "GroupFrame") -> None:
        self._frame, self._code = frame, frame.code
        self._stages = frame.tiling.stages if frame.threads.count > 1 else 1
        # The factors that an enclosing loop has already asked for.
        self._pipelined: set[ir.Value] = set()

    def stage(self, factor: ir.Value) -> None:
        if factor in self._pipelined:
            return
        self._lay_out(factor, stages=1)
        with self._frame.fenced():
            if self._copyable(factor):
                self._copy(factor)
                self._code.effect("commit_copies")
                self._code.effect("await_copies", None, 0)
            else:
                self._compute(factor)
            self._publish([factor])

    @contextmanager
    def pipeline(self, loop: ir.Loop) -> Iterator[Callable[[], None]]:
        """Copies run ahead of the loop. Gives what each of its iterations must begin with."""
        frame, code, stages, axis = self._frame, self._code, self._stages, loop.axis
        ahead = [x for x in loop.body if isinstance(x, ir.Value) and self._can_run_ahead(x, loop)]
        if not ahead:
            yield lambda: None
            return
        self._pipelined.update(ahead)
        tiles = [self._lay_out(factor, stages) for factor in ahead]
        (start, stop), size = map(frame.scalar, loop.operands), frame.tiling.sizes[axis]

        def turn_to(position: Expr) -> None:
            frame.enter_tile(axis, position)
            for tile in tiles:
                tile.stage = (position - start) // size % stages

        def request(position: Expr) -> None:
            with code.when(position < stop):
                turn_to(position)
                for factor in ahead:
                    self._copy(factor)
            # An empty batch past the end keeps the count that `await_copies` relies on.
            code.effect("commit_copies")

        def advance() -> None:
            position = frame.spans[axis].start
            code.effect("await_copies", None, stages - 2)
            self._publish(ahead)
            # Past this, no thread reads the last iteration's stage, which is filled next.
            frame.barrier()
            request(position + (stages - 1) * size)
            turn_to(position)

        frame.barrier()
        for step in range(stages - 1):
            request(start + step * size)
        yield advance
        code.effect("await_copies", None, 0)

    def _can_run_ahead(self, factor: ir.Value, loop: ir.Loop) -> bool:
        """Whether its address in a later iteration can be known now."""
        frame = self._frame
        if factor not in frame.placement.staged or not self._copyable(factor):
            return False
        inside = set(loop.body).intersection(postorder(self._source(factor).operands, frame.ready))
        return all(
            x.axis is loop.axis
            if isinstance(x, ir.Index)
            else isinstance(x, ir.Constant | ir.Apply)
            for x in inside
        ) and inside.isdisjoint(frame.placement.kept)

    def _source(self, factor: ir.Value) -> ir.Value:
        """What is staged: a factor before its widening, if it lies in memory or a unit takes it."""
        dot = self._frame.placement.staged[factor]
        source = factors(dot)[factor is dot.operands[1]]
        is_raw = isinstance(source, ir.Load) or self._frame.fragments[dot.axes].instruction
        return source if is_raw and not source.dtype.is_packed else factor

    def _copyable(self, factor: ir.Value) -> ir.Axis | None:
        """The axis along which it lies in memory in aligned chunks, if copies can bring it."""
        frame, source = self._frame, self._source(factor)
        if self._stages == 1 or not isinstance(source, ir.Load) or source.dtype is DType.BOOL:
            return None
        if not is_safe(source.operands, source.view, frame.bounds):
            return None
        dot, chunk = frame.placement.staged[factor], CHUNK_BYTES // source.dtype.alignment
        axis = next((axis for axis in factor.axes if runs_along(source, axis)), None)
        layout = source.view.layout
        steps = layout.offset, *(stride.step for stride in layout.strides[:-1])
        if axis is None or any(exact_div(step, chunk) is None for step in steps):
            return None
        size, length = frame.tiling.sizes[axis], frame.bounds.length(axis)
        is_aligned = frame.bounds.of(axis.start) == (0, 0) and (size % chunk == 0 or size == length)
        # Matrix units transpose only 16-bit elements.
        is_readable = (
            axis is dot.axis or source.dtype.bits == 16 or not frame.fragments[dot.axes].instruction
        )
        return axis if is_aligned and is_readable else None

    def _lay_out(self, factor: ir.Value, stages: int) -> SharedTile:
        frame, dot = self._frame, self._frame.placement.staged[factor]
        side, fragments = int(factor is dot.operands[1]), frame.fragments[dot.axes]
        dtype, own, inner = self._source(factor).dtype, dot.axes[side], self._copyable(factor)
        dtype = kept_dtype(dtype)
        sizes = {axis: frame.tiling.sizes[axis] for axis in (dot.axis, own)}
        if inner is None and fragments.instruction is None:
            frame.shared[factor] = frame.padded_tile(dtype, sizes)
            return frame.shared[factor]
        if fragments.instruction:
            sizes = {
                own: fragments.extent(side),
                dot.axis: round_up(sizes[dot.axis], fragments.shape[2]),
            }
        outer, inner = (dot.axis, own) if inner is own else (own, dot.axis)
        chunk = CHUNK_BYTES // dtype.alignment
        sizes = {outer: round_up(sizes[outer], CHUNK_ROWS), inner: round_up(sizes[inner], chunk)}
        memory = frame.allocate_shared(dtype, stages * math.prod(sizes.values()))
        frame.shared[factor] = SharedTile(memory, dtype, sizes, is_chunked=True)
        return frame.shared[factor]

    def _compute(self, factor: ir.Value) -> None:
        frame, tile, source = self._frame, self._frame.tile(factor), self._source(factor)
        sizes = tile.sizes if tile.is_chunked else frame.tiling.sizes
        counts = {axis: sizes[axis] for axis in frame.ordered(factor.axes, [source])}
        with frame.spread(counts) as point:
            element = self._code.register(ex.constant(0, source.dtype))
            with self._code.when(frame.inside(point, counts)):
                self._code.set(element, frame.element(source, point))
            frame.keep(factor, point, self._code.get(element))

    def _copy(self, factor: ir.Value) -> None:
        frame, tile, source = self._frame, self._frame.tile(factor), self._source(factor)
        assert isinstance(source, ir.Load)
        (outer, rows), (inner, width) = tile.sizes.items()
        guard, _ = frame.check(source.view, source.operands, Point())
        with frame.spread({outer: rows, inner: width // tile.chunk}, {inner: tile.chunk}) as point:
            offset, nbytes = self._code.register(0), self._code.register(0)
            with self._code.when(guard), self._code.when(frame.inside(point, tile.sizes)):
                index = [frame.element(i, point) for i in source.operands]
                self._code.set(offset, frame.address(source.view, index).offset)
                left = frame.spans[inner].length - point.offsets[inner]
                self._code.set(nbytes, ex.minimum(left, tile.chunk) * tile.dtype.alignment)
            to, buffer = tile.address(point.offsets).offset, frame.buffers[source.view.buffer]
            operands = self._code.get(offset), self._code.get(nbytes)
            self._code.body.append(Copy(tile.memory, to, buffer, *operands))

    def _publish(self, staged: list[ir.Value]) -> None:
        frame = self._frame
        units = (frame.fragments[frame.placement.staged[x].axes].instruction for x in staged)
        if any(unit and unit.rhs is None for unit in units):
            self._code.effect("publish")
