"""The dot driver for one thread with vector registers, whatever the instruction."""

import math
from functools import cache, partial
from itertools import product
from typing import TYPE_CHECKING, TypeAlias

from tilework.dtypes import INT8_SHIFTED, DType
from tilework.dtypes.formats import NAN_SHIFT, SHIFT_BIAS
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.lower.loops import Register
from tilework.lower.memory import Address, load
from tilework.lower.placement import Holder
from tilework.tile import ir
from tilework.tile.dot_tiling import packed_view
from tilework.tile.panels import level_bias, read_quad

if TYPE_CHECKING:
    from tilework.lower.vector import VectorFrame

_CACHE_LINE = 64
# A register block's accumulators, by row and vector.
Block: TypeAlias = dict[tuple[int, int], Register]


class RegisterBlocking:
    """Holds a block of results in vectors along the columns, and broadcasts each row's words.

    A block of any height adds the same terms in the same order, so a row gives the same bits alone
    as among others.
    """

    def __init__(self, frame: "VectorFrame", dot: ir.Dot, result: Holder, from_zero: bool) -> None:
        self.frame, self.code, self.dot = frame, frame.code, dot
        self.result, self.from_zero = result, from_zero
        self.plan = frame.plans[dot]
        self.instruction = self.plan.instruction
        self.rows, self.columns = dot.axes

    def run(self) -> None:
        frame, code = self.frame, self.code
        height, width = self.instruction.block[0], self.plan.vectors * self.instruction.lanes
        rows = frame.spans[self.rows].length
        rest, whole = rows % height, rows // height * height
        with (
            code.when(self._guard()),
            code.loop(0, frame.spans[self.columns].length, width) as column,
        ):
            if ex.known(whole) != 0:
                with code.loop(0, whole, height) as row:
                    self._block(row, column, height)
            for count in range(1, height):
                if ex.known(rest) in (None, count):
                    with code.when(ex.equal(rest, count)):
                        self._block(whole, column, count)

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

    def _block(self, row: Expr, column: Expr, height: int) -> None:
        frame, code, lanes = self.frame, self.code, self.instruction.lanes
        rows = [row + i for i in range(height)]
        columns = [column + j * lanes for j in range(self.plan.vectors)]
        points = {
            (i, j): Point({self.rows: rows[i], self.columns: ex.ramp(columns[j], 1, lanes)})
            for i, j in product(range(height), range(len(columns)))
        }
        zero = ex.constant(0, self.dot.dtype)
        block = {
            key: code.register(zero if self.from_zero else frame.read(self.result, point), lanes)
            for key, point in points.items()
        }
        depth = frame.spans[self.dot.axis].length
        lhs, rhs = self.plan.lhs, self.plan.rhs
        step = rhs.format.group if isinstance(rhs, ir.Decoded) else self.instruction.depth
        with code.loop(0, depth // step) as i:
            if height == self.instruction.block[0]:
                self._prefetch(column, row // height * (depth // step) + i)
            if isinstance(lhs, ir.Decoded) and isinstance(rhs, ir.Decoded):
                self._add_group(block, rows, columns, i, lhs, rhs)
            else:
                self._add_word(block, rows, columns, i * step)
        for key, point in points.items():
            frame.keep(self.result, point, code.get(block[key]))

    def _prefetch(self, column: Expr, line: Expr) -> None:
        """While rows go by one panel of weights, fetch the next, a cache line at each step."""
        view = self.plan.rhs and packed_view(self.plan.rhs)
        if view:
            following = self.frame.spans[self.columns].start + column + self.instruction.panel
            address = self.frame.address(view, [following, *[0] * (len(view.shape) - 1)])
            self.code.effect("prefetch", address.memory, address.offset + line * _CACHE_LINE)

    def _add_word(self, block: Block, rows: list[Expr], columns: list[Expr], k: Expr) -> None:
        (lhs, rhs, _), plan, lanes = self.dot.operands, self.plan, self.instruction.lanes
        weights = [
            self._word(plan.rhs or rhs, Point({self.dot.axis: k, self.columns: column}), lanes)
            for column in columns
        ]
        for i, row in enumerate(rows):
            word = self._word(plan.lhs or lhs, Point({self.dot.axis: k, self.rows: row}), 1)
            for j, weight in enumerate(weights):
                self._multiply(block[i, j], word, weight)

    def _word(self, factor: ir.Value, point: Point, lanes: int) -> Expr:
        """`lanes` neighbouring words of a factor, from `point` on."""
        frame = self.frame
        if isinstance(factor, ir.Load) and factor not in frame.ready:
            address = frame.address(factor.view, (frame.element(i, point) for i in factor.operands))
        else:
            address = frame.home(factor, point)
        if self.instruction.depth > 1:
            return self.code.load(address.memory, address.offset, DType.UINT32, lanes)
        run = Address(address.memory, address.dtype, ex.ramp(address.position, 1, lanes))
        return ex.cast(ex.bitcast(load(self.code, run, None), factor.dtype), self.dot.dtype)

    def _multiply(self, total: Register, word: Expr, weights: Expr) -> None:
        factors = ex.broadcast(word, total.lanes), weights
        if self.instruction.depth > 1:
            lhs, rhs = self.instruction.lhs, self.instruction.rhs
            factors = ex.bitcast(factors[0], lhs), ex.bitcast(factors[1], rhs)
        self.code.set(total, self.instruction.emit(self.code.get(total), *factors))

    def _add_group(
        self,
        block: Block,
        rows: list[Expr],
        columns: list[Expr],
        group: Expr,
        lhs: ir.Decoded,
        rhs: ir.Decoded,
    ) -> None:
        """Multiply one group's codes in integers, and scale their sum once."""
        frame, code, lanes = self.frame, self.code, self.instruction.lanes
        group = frame.spans[self.dot.axis].start // rhs.format.group + group
        bias = level_bias(self.instruction.rhs)

        def of_row(i: int, name: str, item: int, dtype: DType) -> Expr:
            index = [frame.element(x, Point({self.rows: rows[i]})) for x in lhs.index[:-1]]
            address = frame.address(lhs.fields[name], [*index, group, item])
            return code.load(address.memory, address.offset, dtype)

        def of_columns(j: int, name: str, item: int) -> Expr:
            column = frame.spans[self.columns].start + columns[j]
            address = frame.address(rhs.fields[name], [column, group, item])
            return code.load(address.memory, address.offset, address.dtype, lanes)

        starts = [
            of_row(i, "correction", 0, DType.INT32) if bias else ex.constant(0, DType.INT32)
            for i in range(len(rows))
        ]
        sums = {(i, j): code.register(starts[i], lanes) for i, j in block}
        words = [cache(partial(of_columns, j, "words")) for j in range(len(columns))]
        for step in range(rhs.format.group // 4):
            weights = [
                _levels(rhs, read_quad(each, step, rhs.format.code_bits), bias) for each in words
            ]
            for i in range(len(rows)):
                codes = of_row(i, "codes", 4 * step, DType.UINT32)
                for j, weight in enumerate(weights):
                    self._multiply(sums[i, j], codes, weight)

        scales = [ex.cast(of_columns(j, "scale", 0), DType.FP32) for j in range(len(columns))]
        is_shifted = lhs.format is INT8_SHIFTED
        if is_shifted:
            scales = [_ready_to_shift(scale) for scale in scales]
        for i in range(len(rows)):
            own = of_row(i, "shift" if is_shifted else "scale", 0, DType.FP32)
            for j, scale in enumerate(scales):
                both = _shifted(scale, own) if is_shifted else scale * own
                exact = ex.convert(code.get(sums[i, j]), DType.FP32)
                code.set(block[i, j], ex.fma(exact, both, code.get(block[i, j])))


def _ready_to_shift(scales: Expr) -> Expr:
    not_a_number = ex.bitcast(ex.constant(NAN_SHIFT, DType.UINT32), DType.FP32)
    return ex.where(abs(scales) < math.inf, scales * 2.0**-SHIFT_BIAS, not_a_number)


def _shifted(scales: Expr, shift: Expr) -> Expr:
    """Add to the exponents. Halves add with saturation, so `NAN_SHIFT` in either gives NaN."""
    a, b = (ex.bitcast(ex.broadcast(x, scales.lanes), DType.UINT16) for x in (scales, shift))
    return ex.bitcast(a + ex.minimum(b, ~a), DType.FP32)


def _levels(weights: ir.Decoded, words: Expr, bias: int) -> Expr:
    """The bytes that the instruction takes, for the bytes or the low nibbles of `words`."""
    levels = weights.format.levels
    if levels is None:
        return words
    table = tuple(int(level + bias) % 256 for level in (*levels, *[0] * (16 - len(levels))))
    codes = ex.bitcast(words, DType.UINT8)
    return ex.operation("lookup_nibbles", DType.UINT8, ex.constant(table, DType.UINT8), codes)
