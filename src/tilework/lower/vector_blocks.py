"""The dot driver's step for quantized factors: codes meet in integers, and sums are scaled once."""

import math
from functools import cache, partial
from typing import TYPE_CHECKING

from tilework.dtypes import INT8_SHIFTED, DType
from tilework.dtypes.formats import NAN_SHIFT, SHIFT_BIAS
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.tile import ir
from tilework.tile.panels import (
    STRETCH,
    is_unsigned,
    level_bias,
    level_gain,
    level_unit,
    part_types,
    read_quad,
)
from tilework.tile.targets import HalfSums

if TYPE_CHECKING:
    from tilework.lower.vector_dot import Block, RegisterBlocking

FP32 = DType.FP32


class Stretch:
    """One block of each row's activations, and the weights in panels that it meets."""

    def __init__(
        self, driver: "RegisterBlocking", rows: list[Expr], columns: list[Expr], number: Expr
    ) -> None:
        lhs, rhs = driver.plan.lhs, driver.plan.rhs
        assert isinstance(lhs, ir.Decoded) and isinstance(rhs, ir.Decoded)
        self._driver, self._frame, self._code = driver, driver.frame, driver.code
        self._lhs, self._rhs, self._format = lhs, rhs, rhs.format
        self._rows, self._columns = rows, columns
        self._number, self._row_block = number, cache(self._find_row_block)
        first = self._frame.element(rhs.index[-1], Point({driver.dot.axis: ex.lift(0)}))
        own = first // STRETCH + number
        self._bias = level_bias(driver.instruction.rhs)
        self._gain = self._unit = 1
        if driver.instruction.takes_half_range:
            self._gain, self._unit = level_gain(self._format), level_unit(self._format)
        per_block = self._format.group // STRETCH
        self._block, self._place = own // per_block, own % per_block
        self._word = cache(self._load_word)

    def add_to(self, block: "Block") -> None:
        code, lanes = self._code, self._driver.instruction.lanes
        runs, zero = STRETCH // self._format.run, ex.constant(0, DType.INT32)
        rows, columns = range(len(self._rows)), range(len(self._columns))
        for run in range(runs):
            correction = cache(partial(self._of_row, "correction", run, DType.INT32))
            sums = {
                (i, j): code.register(correction(i) if self._bias else zero, lanes)
                for i, j in block
            }
            self._add_quads(sums, range(run * 8 // runs, (run + 1) * 8 // runs))
            affines = [self._scale_and_offset(j, self._place * runs + run) for j in columns]
            is_shifted = self._lhs.format is INT8_SHIFTED
            for i in rows:
                own = self._of_row("shift" if is_shifted else "scale", 0, FP32, i)
                if any(offset is not None for _, offset in affines):
                    # The correction is -128 times the sum of the codes.
                    exact = self._of_row("correction", run, DType.INT32, i)
                    row_sum = ex.convert(ex.broadcast(exact, lanes), FP32) * own
                for j, (scale, offset) in enumerate(affines):
                    both = _shifted(scale, own) if is_shifted else scale * own
                    total = ex.fma(
                        ex.convert(code.get(sums[i, j]), FP32), both, code.get(block[i, j])
                    )
                    code.set(
                        block[i, j], total if offset is None else ex.fma(offset, row_sum, total)
                    )

    def _add_quads(self, sums: "Block", quads: range) -> None:
        """Levels over their unit are so small that as many quads as that can share a 16-bit sum."""
        code, emit, unit = self._code, self._driver.instruction.emit, self._unit
        halves: dict[tuple[int, int], Expr] = {}
        for quad in quads:
            weights = [self._levels(j, quad) for j in range(len(self._columns))]
            for i in range(len(self._rows)):
                codes = self._of_row("codes", 4 * quad, DType.UINT32, i)
                for j, levels in enumerate(weights):
                    factors, total = self._driver.factors(codes, levels), sums[i, j]
                    if not isinstance(emit, HalfSums):
                        code.set(total, emit(code.get(total), *factors))
                        continue
                    half = emit.multiply(halves.pop((i, j), None), *factors)
                    if (quad + 1) % unit and quad != quads[-1]:
                        halves[i, j] = code.get(code.register(half, half.lanes))
                    else:
                        code.set(total, emit.widen(code.get(total), half, unit))

    def _of_row(self, name: str, item: int, dtype: DType, i: int) -> Expr:
        address = self._frame.address(self._lhs.fields[name], [*self._row_block(i), item])
        return self._code.load(address.memory, address.offset, dtype)

    def _find_row_block(self, i: int) -> list[Expr]:
        point = Point({self._driver.rows: self._rows[i], self._driver.dot.axis: ex.lift(0)})
        *leading, first = (self._frame.element(x, point) for x in self._lhs.index)
        return [*leading, first // STRETCH + self._number]

    def _of_columns(self, name: str, item: ex.Operand, j: int) -> Expr:
        point = Point({self._driver.columns: self._columns[j]})
        column = self._frame.element(self._rhs.index[0], point)
        address = self._frame.address(self._rhs.fields[name], [column, self._block, item])
        lanes = self._driver.instruction.lanes
        return self._code.load(address.memory, address.offset, address.dtype, lanes)

    def _load_word(self, j: int, number: int) -> Expr:
        return self._of_columns("words", self._place * self._format.code_bits + number, j)

    def _levels(self, j: int, quad: int) -> Expr:
        """The bytes that the instruction takes, over their unit."""
        words, levels = read_quad(partial(self._word, j), quad, self._format), self._format.levels
        if levels is None:
            return ex.lift(words) >> self._unit.bit_length() - 1
        padded = *levels, *[0] * (16 - len(levels))
        table = tuple(int(x * self._gain + self._bias) % 256 // self._unit for x in padded)
        codes = ex.bitcast(words, DType.UINT8)
        return ex.operation("lookup_nibbles", DType.UINT8, ex.constant(table, DType.UINT8), codes)

    def _scale_and_offset(self, j: int, run: Expr) -> tuple[Expr, Expr | None]:
        """What multiplies the sum of the products, and what multiplies the row's correction."""
        format, parts = self._format, part_types(self._format)

        def part(name: str) -> Expr:
            whole, factor = ex.cast(self._of_columns(name, 0, j), FP32), f"{name}_factor"
            return (
                whole * ex.cast(self._of_columns(factor, run, j), FP32)
                if factor in parts
                else whole
            )

        scale, offset = part("scale"), part("offset") if "offset" in parts else None
        if is_unsigned(format):
            # In the top bits of a signed byte, a code counts from the middle of its range.
            if middle := (1 << format.code_bits - 1) - format.zero:
                offset = scale * middle if offset is None else ex.fma(scale, middle, offset)
            scale = scale * 2.0 ** (format.code_bits - 8)
        if self._gain != 1:
            scale = scale * (1 / self._gain)
        if self._lhs.format is INT8_SHIFTED:
            scale = _ready_to_shift(scale)
        return scale, None if offset is None else offset * (-1 / 128)


def _ready_to_shift(scales: Expr) -> Expr:
    not_a_number = ex.bitcast(ex.constant(NAN_SHIFT, DType.UINT32), FP32)
    return ex.where(abs(scales) < math.inf, scales * 2.0**-SHIFT_BIAS, not_a_number)


def _shifted(scales: Expr, shift: Expr) -> Expr:
    """Add to the exponents. Halves add with saturation, so `NAN_SHIFT` in either gives NaN."""
    a, b = (ex.bitcast(ex.broadcast(x, scales.lanes), DType.UINT16) for x in (scales, shift))
    return ex.bitcast(a + ex.minimum(b, ~a), FP32)
