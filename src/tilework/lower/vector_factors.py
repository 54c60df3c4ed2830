"""Copies a dot's factors into one thread's scratch, as the words that its instruction takes."""

import operator
from collections.abc import Iterator
from functools import partial, reduce
from typing import TYPE_CHECKING

from tilework.dtypes import DType
from tilework.ir import ceil_div, round_up
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.lower.transpose import across_lines
from tilework.tile import Space, ir

if TYPE_CHECKING:
    from tilework.lower.vector import VectorFrame


class StagedFactor:
    """The left factor lies in rows. The right one lies in panels, each as wide as a register block.

    Either is computed along the axis on which its source is contiguous, and transposed if that is
    the other one. Offsets along the shared axis count words, and zeros fill the last word.
    """

    def __init__(self, frame: "VectorFrame", dot: ir.Dot, side: int) -> None:
        self._frame, self._code, plan = frame, frame.code, frame.plans[dot]
        self._lanes, self._depth = plan.instruction.lanes, plan.instruction.depth
        self._element = (plan.instruction.lhs, plan.instruction.rhs)[side]
        self._dtype = self._element if self._depth == 1 else DType.UINT32
        self._own, self._shared = dot.axes[side], dot.axis
        self._inner = self._own if side else self._shared
        value = dot.operands[side]
        # The cast of the right factor would only widen what the instruction takes as it is.
        self._value = value.operands[0] if side and value not in frame.ready else value
        self._panel = plan.vectors * self._lanes if side else 1
        # The extra vector keeps rows and panels in different sets of the cache.
        self._pitch = self._capacity(self._shared) * self._panel + self._lanes
        words = ceil_div(self._capacity(self._own), self._panel) * self._pitch
        storage = frame.target.storage(Space.REGISTER)
        self.memory = self._code.allocate(self._dtype, words, storage)
        self._fill()

    def offset(self, own: Expr, word: Expr) -> Expr:
        position = own // self._panel * self._pitch + word * self._panel + own % self._panel
        return position * self._dtype.alignment

    def _per_word(self, axis: ir.Axis) -> int:
        return self._depth if axis is self._shared else 1

    def _capacity(self, axis: ir.Axis) -> int:
        return round_up(ceil_div(self._frame.tiling.sizes[axis], self._per_word(axis)), self._lanes)

    def _count(self, axis: ir.Axis) -> Expr:
        step = self._per_word(axis)
        return (self._frame.spans[axis].length + (step - 1)) // step

    def _fill(self) -> None:
        code, along = self._code, self._source_axis()
        across = self._own if along is self._shared else self._shared

        def store(line: Expr, offset: Expr, words: Expr) -> None:
            place = (line, offset) if across is self._own else (offset, line)
            code.store(self.memory, self.offset(*place), words)

        if along is self._inner:
            with code.loop(0, self._count(across)) as line:
                for offset, words in self._line(along, line):
                    store(line, offset, words)
            return
        shape, longest = (self._count(across), self._count(along)), self._capacity(along)
        lines = partial(self._line, along)
        for each in across_lines(code, lines, shape, longest, self._dtype, self._lanes):
            store(*each)

    def _source_axis(self) -> ir.Axis:
        frame, needed = self._frame, self._frame.needed([self._value])
        holders = (x.variable if isinstance(x, ir.Read) else x for x in needed)
        kept = [frame.order(x)[-1] for x in holders if x in frame.placement.kept]
        outer = self._own if self._inner is self._shared else self._shared
        return frame.busiest_axis((outer, self._inner), kept, needed)

    def _line(self, along: ir.Axis, line: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The vectors of words in one line, each after its offset."""
        for start, mask in self._frame.vectors(along, self._lanes * self._per_word(along)):
            if along is self._shared:
                yield start // self._depth, self._words_along_depth(line, start, mask)
            else:
                yield start, self._words_across_depth(start, line * self._depth, mask)

    def _elements(self, own: Expr, k: Expr, mask: Expr | None) -> Expr:
        value = self._frame.element(self._value, Point({self._own: own, self._shared: k}, mask))
        return ex.broadcast(ex.cast(value, self._element), max(own.lanes, k.lanes))

    def _words_along_depth(self, own: Expr, k: Expr, mask: Expr | None) -> Expr:
        elements = self._elements(own, ex.ramp(k, 1, self._lanes * self._depth), mask)
        if mask is not None and self._depth > 1:
            elements = ex.where(mask, ex.bitcast(elements, ex.unsigned(self._element)), 0)
        return ex.bitcast(elements, self._dtype)

    def _words_across_depth(self, own: Expr, k: Expr, mask: Expr | None) -> Expr:
        run, length = ex.ramp(own, 1, self._lanes), self._frame.spans[self._shared].length
        if self._depth == 1:
            return self._elements(run, k, mask)

        def part(i: int) -> Expr:
            is_there = i == 0 or length.multiple % self._depth == 0
            elements = self._elements(
                run, k + i if is_there else ex.minimum(k + i, length - 1), mask
            )
            bits = ex.convert(ex.bitcast(elements, ex.unsigned(self._element)), DType.UINT32)
            return (
                bits if is_there else ex.where(k + i < length, bits, 0)
            ) << i * self._element.bits

        return reduce(operator.or_, map(part, range(self._depth)))
