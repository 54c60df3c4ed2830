"""A dot's factors, as the words that its instruction takes."""

import operator
from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import TYPE_CHECKING

from tilework.dtypes import DType
from tilework.ir import ceil_div, round_up
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.lower.memory import is_uncached
from tilework.lower.transpose import across_lines, transpose
from tilework.tile import Space, ir
from tilework.tile.dot_tiling import runs_along

if TYPE_CHECKING:
    from tilework.lower.vector import VectorFrame

_LINES_AHEAD = 4


class Factor:
    """Computes vectors of words from whatever formula gives the elements. Side 0 is the left.

    Offsets along the shared axis count words, and zeros fill the last word.
    """

    def __init__(self, frame: "VectorFrame", dot: ir.Dot, side: int) -> None:
        instruction, value = frame.plans[dot].instruction, dot.operands[side]
        self._frame, self._lanes, self._depth = frame, instruction.lanes, instruction.depth
        self._element = (instruction.lhs, instruction.rhs)[side]
        self.dtype = self._element if self._depth == 1 else DType.UINT32
        self.own, self.shared = dot.axes[side], dot.axis
        # The cast of the right factor would only widen what the instruction takes as it is.
        self._value = value.operands[0] if side and value not in frame.ready else value
        needed = frame.needed([self._value])
        holders = (x.variable if isinstance(x, ir.Read) else x for x in needed)
        kept = [frame.order(x)[-1] for x in holders if x in frame.placement.kept]
        axes = (self.shared, self.own) if side else (self.own, self.shared)
        # The axis along which the elements are cheapest to compute.
        self.grain = frame.busiest_axis(axes, kept, needed)
        loads = [x for x in needed if isinstance(x, ir.Load) and len(x.axes) == 2]
        self.is_in_panels = (
            bool(loads)
            and self._depth == 1
            and frame.bounds.of(self.own.start) == (0, 0)
            and all(_is_panel_row(x, self.own, instruction.panel) for x in loads)
        )
        self._sources = [
            x
            for x in needed
            if isinstance(x, ir.Load)
            and x not in frame.ready
            and len(x.axes) == 2
            and runs_along(x, self.grain)
        ]

    def count(self, axis: ir.Axis) -> Expr:
        """The words along `axis` in the current tile."""
        step = self._per_word(axis)
        return (self._frame.spans[axis].length + (step - 1)) // step

    def capacity(self, axis: ir.Axis) -> int:
        """The most words along `axis`, in whole vectors."""
        return round_up(ceil_div(self._frame.tiling.sizes[axis], self._per_word(axis)), self._lanes)

    def vectors(self) -> Iterator[tuple[Expr, Expr | None]]:
        """The first element of each vector along the grain, and which of its elements exist."""
        return self._frame.vectors(self.grain, self._lanes * self._per_word(self.grain))

    def line(self, line: Expr) -> Iterator[tuple[Expr, Expr]]:
        """The vectors of one line along the grain, each after its offset."""
        for start, mask in self.vectors():
            self._prefetch(line + _LINES_AHEAD, start)
            yield start // self._per_word(self.grain), self.words(line, start, mask)

    def words(self, line: Expr, start: Expr, mask: Expr | None) -> Expr:
        run = ex.ramp(start, 1, self._lanes * self._per_word(self.grain))
        if self.grain is self.own:
            return self._interleaved(run, line * self._depth, mask)
        elements = self._elements(line, run, mask)
        if mask is not None and self._depth > 1:
            elements = ex.where(mask, ex.bitcast(elements, ex.unsigned(self._element)), 0)
        return ex.bitcast(elements, self.dtype)

    def side_by_side(self, k: Expr, start: Expr, vectors: int) -> list[Expr]:
        """Neighbouring vectors of a panel. Decoded as one, narrow steps take fewer instructions."""
        lanes = self._lanes
        whole = self._elements(ex.ramp(start, 1, vectors * lanes), k, None)
        return [ex.shuffle(whole, range(j * lanes, (j + 1) * lanes)) for j in range(vectors)]

    def square(self, first: Expr, k: Expr, mask: Expr | None) -> list[Expr]:
        """The words from `k` on, each of a vector of lines. The last line fills the vector."""
        count, lines = self.count(self.own), [first + i for i in range(self._lanes)]
        if count.multiple % self._lanes:
            lines = [ex.minimum(line, count - 1) for line in lines]
        return transpose([self.words(line, k, mask) for line in lines])

    def prefetch_next_tile(self, word: Expr, start: Expr) -> None:
        """Fetch what lies a tile further along the shared axis, if it comes from memory."""
        k = word * self._depth + self._frame.tiling.sizes[self.shared]
        for load, i in product(self._sources, range(self._depth)):
            if is_uncached(load.view):
                self._frame.prefetch(load, Point({self.shared: k + i, self.own: start}))

    def _prefetch(self, line: Expr, start: Expr) -> None:
        """Lines are too short for the processor's own prefetcher to get going."""
        frame, across = self._frame, self.own if self.grain is self.shared else self.shared
        step, last = self._per_word(across), frame.spans[across].length - 1
        for load, i in product(self._sources, range(step)):
            point = Point({across: ex.minimum(line * step + i, last), self.grain: start})
            frame.prefetch(load, point)

    def _per_word(self, axis: ir.Axis) -> int:
        return self._depth if axis is self.shared else 1

    def _elements(self, own: Expr, k: Expr, mask: Expr | None) -> Expr:
        value = self._frame.element(self._value, Point({self.own: own, self.shared: k}, mask))
        return ex.broadcast(ex.cast(value, self._element), max(own.lanes, k.lanes))

    def _interleaved(self, own: Expr, k: Expr, mask: Expr | None) -> Expr:
        if self._depth == 1:
            return self._elements(own, k, mask)
        length = self._frame.spans[self.shared].length

        def part(i: int) -> Expr:
            exists = i == 0 or length.multiple % self._depth == 0
            elements = self._elements(own, k + i if exists else ex.minimum(k + i, length - 1), mask)
            bits = ex.convert(ex.bitcast(elements, ex.unsigned(self._element)), DType.UINT32)
            return (bits if exists else ex.where(k + i < length, bits, 0)) << i * self._element.bits

        return reduce(operator.or_, map(part, range(self._depth)))


class StagedFactor:
    """A copy in scratch: the left factor in rows, the right in panels of one register block."""

    def __init__(self, frame: "VectorFrame", dot: ir.Dot, side: int) -> None:
        factor, plan, code = Factor(frame, dot, side), frame.plans[dot], frame.code
        own, shared, lanes = factor.own, factor.shared, plan.instruction.lanes
        self._dtype, self._panel = factor.dtype, plan.vectors * lanes if side else 1
        # The extra vector keeps rows and panels in different sets of the cache.
        self._pitch = factor.capacity(shared) * self._panel + lanes
        words = ceil_div(factor.capacity(own), self._panel) * self._pitch
        self.memory = code.allocate(factor.dtype, words, frame.target.storage(Space.REGISTER))

        along = factor.grain
        across = own if along is shared else shared

        def store(line: Expr, offset: Expr, vector: Expr) -> None:
            place = (line, offset) if across is own else (offset, line)
            code.store(self.memory, self.offset(*place), vector)

        if along is (own if side else shared):
            with code.loop(0, factor.count(across)) as line:
                for offset, vector in factor.line(line):
                    store(line, offset, vector)
        else:
            shape, longest = (factor.count(across), factor.count(along)), factor.capacity(along)
            for each in across_lines(code, factor.line, shape, longest, factor.dtype, lanes):
                store(*each)

    def offset(self, own: Expr, word: Expr) -> Expr:
        position = own // self._panel * self._pitch + word * self._panel + own % self._panel
        return position * self._dtype.alignment


def _is_panel_row(load: ir.Load, axis: ir.Axis, panel: int) -> bool:
    """Whether `axis` counts the rows of a weight that lies in such panels, from the first."""
    packing, row = load.view.packing, load.operands[0]
    is_plain = isinstance(row, ir.Index) and row.axis is axis
    return packing is not None and packing.panel % panel == 0 and is_plain
