"""The dot driver for one thread with vector registers, whatever the instruction."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import TYPE_CHECKING, TypeAlias

from tilework.dtypes import DType
from tilework.ir import ceil_div, evaluate
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.lower.instructions import has_whole_words, tile_lengths
from tilework.lower.loops import Memory, Register
from tilework.lower.memory import load
from tilework.lower.placement import Holder
from tilework.lower.vector_blocks import Stretch
from tilework.lower.vector_factors import Factor, StagedFactor
from tilework.tile import ir
from tilework.tile.dot_tiling import packed_view
from tilework.tile.panels import STRETCH

if TYPE_CHECKING:
    from tilework.lower.vector import VectorFrame

_CACHE_LINE = 64
# More than this at each step would hold up the loads that the products wait for.
_MOST_PREFETCHES = 3
# In bytes, how far ahead of a stream that is read once its prefetches run.
_STREAM_AHEAD = 4096
_MANY_ROWS = 48
# One part in this many is worth a narrower block.
_LEAST_WASTE = 16
# A register block's accumulators, by row and vector.
Block: TypeAlias = dict[tuple[int, int], Register]


class RegisterBlocking:
    """Holds a block of results in vectors along the columns, and broadcasts each row's words.

    A block of any height adds the same terms in the same order, so a row gives the same bits alone
    as among others, and the same whether its factors are packed, staged or read in place.
    """

    def __init__(self, frame: "VectorFrame", dot: ir.Dot, result: Holder, from_zero: bool) -> None:
        self.frame, self.code, self.dot = frame, frame.code, dot
        self.result, self.from_zero = result, from_zero
        self.plan = frame.plans[dot]
        self.instruction = self.plan.instruction
        self.rows, self.columns = dot.axes
        # Linked dots are often narrow. Rows in scratch can come in whole blocks, so that the code
        # goes into blocks of every width, rather than of every height.
        self._pads_rows = (
            frame.link is not None
            and self.plan.lhs is self.plan.rhs is None
            and not tile_lengths(self.rows, frame.tiling, frame.bounds)
            and frame.tiling.sizes[self.rows] % self.instruction.block[0] == 0
        )
        # By side: 0 is the left.
        self._staged: dict[int, StagedFactor] = {}

    def run(self) -> None:
        frame, code, plan, dot = self.frame, self.code, self.plan, self.dot
        with code.when(self._guard()):
            if plan.lhs is None and not self._is_kept_in_words(dot.operands[0]):
                self._staged[0] = StagedFactor(frame, dot, 0)
            if plan.rhs is not None:
                for column, vectors in self._column_blocks():
                    for row, height in self._row_blocks():
                        self._block(row, column, height, vectors)
                return
            match [*(tile_lengths(self.rows, frame.tiling, frame.bounds) or ())]:
                case _ if Factor(frame, dot, 1).is_in_panels:
                    is_few = frame.spans[self.rows].length <= self.instruction.block[0]
                    with code.when(is_few):
                        self._decode_in_place()
                    with code.when(~is_few):
                        self._stage()
                case []:
                    is_one_row = ex.equal(frame.spans[self.rows].length, 1)
                    with code.when(is_one_row):
                        self._stream(1)
                    with code.when(~is_one_row):
                        self._stage()
                case [height] if height <= self.instruction.block[0]:
                    self._stream(height)
                case _:
                    self._stage()

    def _stage(self) -> None:
        """Copy the right factor near at hand, so that each row is read once and meets all of it."""
        self._staged[1] = StagedFactor(self.frame, self.dot, 1)
        for row, height in self._row_blocks():
            if self.frame.link:
                self._prefetch_strips(row, height)
            for column, vectors in self._column_blocks():
                self._block(row, column, height, vectors)

    def _is_kept_in_words(self, lhs: ir.Value) -> bool:
        frame, instruction = self.frame, self.instruction
        if frame.ready.get(lhs) is not lhs or lhs.dtype is not instruction.lhs:
            return False
        return instruction.depth == 1 or (
            frame.order(lhs)[-1] is self.dot.axis
            and has_whole_words(self.dot, instruction, frame.tiling, frame.bounds)
        )

    def _row_blocks(self) -> Iterator[tuple[Expr, int]]:
        frame, most = self.frame, self.instruction.block[0]
        if self._pads_rows:
            with self.code.loop(0, frame.spans[self.rows].length, most) as row:
                yield row, most
            return
        unit = (
            frame.bounds.multiple(self.rows.stop) if frame.bounds.length(self.rows) is None else 0
        )
        if unit < _MANY_ROWS:
            yield from self._blocks(self.rows, 1, most)
            return
        # The last few rows are then too small a share to be worth a block of every height.
        length, start = frame.spans[self.rows].length, ex.lift(0)
        is_even = unit % 2 == most % 2 == frame.tiling.sizes[self.rows] % 2 == 0
        for height in (most, 2) if is_even else (most, 2, 1):
            stop = start + (length - start) // height * height
            with self.code.loop(start, stop, height) as row:
                yield row, height
            start = stop

    def _column_blocks(self) -> Iterator[tuple[Expr, int]]:
        frame, lanes, vectors = self.frame, self.instruction.lanes, self.plan.vectors
        is_known = tile_lengths(self.columns, frame.tiling, frame.bounds)
        # A packed weight's last panel may be mostly padding.
        length = frame.bounds.length(self.columns) or 0
        is_wasteful = -length % (vectors * lanes) // lanes * lanes * _LEAST_WASTE > length
        if (self.plan.rhs is None or is_wasteful) and (is_known or self._pads_rows):
            yield from self._blocks(self.columns, lanes, vectors)
            return
        # Narrower blocks of every width are not worth their code. Tiles and panels are padded.
        with self.code.loop(0, frame.spans[self.columns].length, vectors * lanes) as column:
            yield column, vectors

    def _blocks(self, axis: ir.Axis, unit: int, most: int) -> Iterator[tuple[Expr, int]]:
        """The start and the units of each block along `axis`. All but the last have `most`."""
        code, frame = self.code, self.frame
        units = (frame.spans[axis].length + (unit - 1)) // unit
        lengths = tile_lengths(axis, frame.tiling, frame.bounds)
        counts = [ceil_div(n, unit) for n in lengths] if lengths else range(most + 1)
        whole = units // most * (most * unit)
        if max(counts) >= most:
            with code.loop(0, whole, most * unit) as start:
                yield start, most
        for rest in sorted({count % most for count in counts} - {0}):
            with code.when(ex.equal(units % most, rest)):
                yield whole, rest

    def _guard(self) -> Expr | None:
        """Check the scalar indices of the factors that are read in place, once for all elements."""
        tests = []
        for factor in (self.plan.lhs, self.plan.rhs):
            if isinstance(factor, ir.Load):
                tests.append(self.frame.check(factor.view, factor.operands, Point())[0])
            elif factor is not None:
                view = next(iter(factor.fields.values()))
                tests.append(self.frame.check(view, factor.index[:-1], Point())[0])
        return ex.all_of(test for test in tests if test is not None)

    @contextmanager
    def _accumulators(self, rows: list[Expr], columns: list[Expr]) -> Iterator[Block]:
        frame, code, lanes = self.frame, self.code, self.instruction.lanes
        points = {
            (i, j): Point({self.rows: row, self.columns: ex.ramp(column, 1, lanes)})
            for (i, row), (j, column) in product(enumerate(rows), enumerate(columns))
        }
        zero = ex.constant(0, self.dot.dtype)
        block = {
            key: code.register(zero if self.from_zero else frame.read(self.result, point), lanes)
            for key, point in points.items()
        }
        yield block
        for key, point in points.items():
            frame.keep(self.result, point, code.get(block[key]))

    def _block(self, row: Expr, column: Expr, height: int, vectors: int) -> None:
        is_quantized, lanes = isinstance(self.plan.rhs, ir.Decoded), self.instruction.lanes
        rows = [row + i for i in range(height)]
        columns = [column + j * lanes for j in range(vectors)]
        step = STRETCH if is_quantized else self.instruction.depth
        steps = (self.frame.spans[self.dot.axis].length + (step - 1)) // step
        next_page = self._next_page()
        self._prefetch_epilogue(row, height, column, vectors)
        with self._accumulators(rows, columns) as block, self.code.loop(0, steps) as i:
            if next_page is not None:
                self._prefetch_page(next_page, column, vectors, i)
            self._prefetch_panel(row, height, column, i, steps)
            if height == self.instruction.block[0]:
                self._prefetch_rows(row, column, i)
            if is_quantized:
                Stretch(self, rows, columns, i).add_to(block)
            else:
                self._add_word(block, rows, i, [self._words(1, j, i, lanes) for j in columns])

    def _decode_in_place(self) -> None:
        """Panels are padded, so whole blocks of columns can be decoded as they are multiplied."""
        factor, lanes = Factor(self.frame, self.dot, 1), self.instruction.lanes
        for column, vectors in self._column_blocks():
            columns = [column + j * lanes for j in range(vectors)]
            for row, height in self._row_blocks():
                rows, words = [row + i for i in range(height)], factor.count(self.dot.axis)
                with self._accumulators(rows, columns) as block, self.code.loop(0, words) as word:
                    self._add_word(block, rows, word, factor.side_by_side(word, column, vectors))

    def _stream(self, height: int) -> None:
        """Multiply each word of the right factor as it is computed, as nothing else needs it."""
        code, lanes, factor = self.code, self.instruction.lanes, Factor(self.frame, self.dot, 1)
        rows = [ex.lift(row) for row in range(height)]
        columns, words = factor.count(self.columns), factor.count(self.dot.axis)
        if factor.grain is self.columns:
            for column, mask in factor.vectors():
                with self._accumulators(rows, [column]) as block, code.loop(0, words) as word:
                    factor.prefetch_next_tile(word, column)
                    self._add_word(block, rows, word, [factor.words(word, column, mask)])
            return
        with code.loop(0, columns, lanes) as column, self._accumulators(rows, [column]) as block:
            for k, mask in factor.vectors():
                for i, weights in enumerate(factor.square(column, k, mask)):
                    word = k // self.instruction.depth + i
                    with code.when(None if mask is None else word < words):
                        self._add_word(block, rows, word, [weights])

    def _prefetch_panel(
        self, row: Expr, height: int, column: Expr, step: Expr, steps: Expr
    ) -> None:
        """While rows go by one panel of weights, each fetches its share of the next."""
        frame, rhs = self.frame, self.plan.rhs
        if not rhs or not (view := packed_view(rhs)) or ex.known(steps) in (None, 0):
            return
        index, group = (
            (rhs.index, rhs.format.group) if isinstance(rhs, ir.Decoded) else (rhs.operands, 1)
        )
        point = Point({self.columns: column, self.dot.axis: ex.lift(0)})
        n, k = (frame.element(i, point) for i in index)
        address = frame.address(view, [n, k // group, *[0] * (len(view.shape) - 2)])
        # A dot may take only a part of the panel. What follows in memory is needed next.
        whole = view.dtype.nbytes(evaluate(view.layout.strides[0].step, {}))
        panel = whole * frame.tiling.sizes[self.dot.axis] // evaluate(view.shape[1] * group, {})
        rows = frame.spans[self.rows].length
        per_row = (rows + (ceil_div(panel, ex.known(steps)) - 1)) // rows
        share = per_row * height
        start = ex.where(rows > self.instruction.block[0], ex.lift(panel), _STREAM_AHEAD)
        start = address.offset + start + row * steps * per_row + step * share
        self.code.effect("prefetch", address.memory, start)
        with self.code.loop(_CACHE_LINE, share, _CACHE_LINE) as line:
            self.code.effect("prefetch", address.memory, start + line)

    def _prefetch_epilogue(self, row: Expr, height: int, column: Expr, vectors: int) -> None:
        """What will be read or written at the block's places arrives while it is multiplied."""
        frame, width = self.frame, vectors * self.instruction.lanes
        accesses = (
            frame.accesses_after(self.dot) if self.plan.rhs and packed_view(self.plan.rhs) else []
        )
        if not accesses:
            return
        with self.code.loop(0, height) as i:
            for view, index in accesses:
                for j in range(0, width, _CACHE_LINE // view.dtype.alignment):
                    point = Point({self.rows: row + i, self.columns: column + j})
                    address = frame.address(view, (frame.element(x, point) for x in index))
                    frame.code.effect("prefetch", address.memory, address.offset)

    def _prefetch_strips(self, row: Expr, height: int) -> None:
        """The next task takes the strips beside this one's, which no prefetcher would guess."""
        frame = self.frame
        for (view, index), across, along in frame.strips(self.dot):
            width = view.dtype.nbytes(frame.tiling.sizes[along])
            with self.code.loop(row, row + height) as i:
                point = Point({across: i, along: ex.lift(0)})
                address = frame.address(view, (frame.element(x, point) for x in index))
                for line in range(width, 2 * width, _CACHE_LINE):
                    self.code.effect("prefetch", address.memory, address.offset + line)

    def _next_page(self) -> Expr | None:
        """If a table says where the right factor lies, the bytes from there to its next entry's."""
        frame, rhs = self.frame, self.plan.rhs
        if not isinstance(rhs, ir.Load) or rhs.view.packing:
            return None
        match rhs.operands[0]:
            case ir.Apply(
                name="cast", operands=(ir.Load(axes=(), operands=(*row, last)) as entry,)
            ):
                distance, start, zero = self.code.register(0), [*map(frame.scalar, row)], ex.lift(0)
                with self.code.when(frame.check(entry.view, entry.operands, Point())[0]):
                    after = ex.minimum(frame.scalar(last) + 1, frame.size(entry.view.shape[-1]) - 1)
                    addresses = [frame.address(entry.view, [*start, i]) for i in (after, zero)]
                    page, first = (ex.cast(load(self.code, x, None), ir.INDEX) for x in addresses)
                    # Zeros pad a row. The next task starts that again, in the pages' next slice.
                    is_last = ex.equal(page, 0)
                    pages = ex.where(is_last, first, page) - frame.scalar(rhs.operands[0])
                    steps = [pages, ex.where(is_last, zero + 1, 0), *[zero] * len(rhs.operands[2:])]
                    self.code.set(distance, frame.address(rhs.view, steps).offset)
                return self.code.get(distance)
        return None

    def _prefetch_page(self, distance: Expr, column: Expr, vectors: int, word: Expr) -> None:
        """A page is too short for the processor's own prefetcher to get going."""
        assert isinstance(self.plan.rhs, ir.Load)
        memory, offset = self._locate(1, column, word)
        elements = vectors * self.instruction.lanes * self.instruction.depth
        for line in range(0, self.plan.rhs.dtype.nbytes(elements), _CACHE_LINE):
            self.code.effect("prefetch", memory, offset + distance + line)

    def _prefetch_rows(self, row: Expr, column: Expr, word: Expr) -> None:
        """While panels go by one block of rows, fetch the next block, a share with each panel."""
        height, width = self.instruction.block[0], self.plan.vectors * self.instruction.lanes
        share = ceil_div(height, ceil_div(self.frame.tiling.sizes[self.columns], width))
        if self.plan.rhs is None and not self.frame.link and share <= _MOST_PREFETCHES:
            (memory, first), (_, second) = (self._locate(0, row + i, word) for i in (0, 1))
            for i in range(share):
                ahead = height + ex.minimum(column // width * share + i, height - 1)
                self.code.effect("prefetch", memory, first + ahead * (second - first))

    def _add_word(self, block: Block, rows: list[Expr], word: Expr, weights: list[Expr]) -> None:
        for i, row in enumerate(rows):
            own = self._words(0, row, word, 1)
            for j, weight in enumerate(weights):
                total, factors = self.code.get(block[i, j]), self.factors(own, weight)
                self.code.set(block[i, j], self.instruction.emit(total, *factors))

    def _locate(self, side: int, own: Expr, word: Expr) -> tuple[Memory, Expr]:
        """The memory that has a word of a factor, and its offset there."""
        if staged := self._staged.get(side):
            return staged.memory, staged.offset(own, word)
        frame, factor = self.frame, (self.plan.lhs or self.dot.operands[0], self.plan.rhs)[side]
        assert factor is not None
        point = Point({self.dot.axis: word * self.instruction.depth, self.dot.axes[side]: own})
        if isinstance(factor, ir.Load) and factor not in frame.ready:
            address = frame.address(factor.view, (frame.element(i, point) for i in factor.operands))
        else:
            address = frame.home(factor, point)
        return address.memory, address.offset

    def _words(self, side: int, own: Expr, word: Expr, lanes: int) -> Expr:
        """A word of a factor, from each of `lanes` neighbouring rows or columns."""
        depth, wanted = self.instruction.depth, (self.instruction.lhs, self.instruction.rhs)[side]
        # Only a right factor that is read in place can be narrower than the instruction's.
        dtype = self.plan.rhs.dtype if side and self.plan.rhs else wanted
        if depth > 1 and dtype is wanted:
            return self.code.load(*self._locate(side, own, word), DType.UINT32, lanes)
        elements = self.code.load(*self._locate(side, own, word), dtype, lanes * depth)
        return ex.cast(elements, wanted)

    def factors(self, word: Expr, weights: Expr) -> tuple[Expr, Expr]:
        """A row's word and a vector of the columns' words, as the instruction takes them."""
        instruction = self.instruction
        word = ex.broadcast(word, instruction.lanes)
        if instruction.depth == 1:
            return word, weights
        return ex.bitcast(word, instruction.lhs), ex.bitcast(weights, instruction.rhs)
