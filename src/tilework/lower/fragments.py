"""How a group's threads hold the result of a dot in their registers."""

from dataclasses import dataclass

from tilework.ir import ceil_div
from tilework.lower.expressions import Expr
from tilework.tile import MatrixInstruction, TileTarget, Tiling, ir


@dataclass(frozen=True)
class Fragments:
    """Units stand in a grid that repeats over the tile. A unit is the threads that issue one matrix
    instruction, or else one thread with one element."""

    instruction: MatrixInstruction | None
    # Both by rows and by columns.
    units: tuple[int, int]
    repeats: tuple[int, int]

    @classmethod
    def of(
        cls, dots: list[ir.Dot], target: TileTarget, tiling: Tiling, threads: int
    ) -> "Fragments":
        """For dots that have the same axes."""
        sizes = [tiling.sizes[axis] for axis in dots[0].axes]
        suitable = (
            each
            for each in target.matrix_instructions
            if tiling.uses_matrix_unit
            and threads % each.threads == 0
            and all(_takes(each, dot) for dot in dots)
            # One that reads the scratchpad is large, and gains nothing on a part of its tile.
            and (each.lhs or all(n % size == 0 for n, size in zip(sizes, each.shape, strict=False)))
        )
        instruction = next(suitable, None)
        shape, count = (
            (instruction.shape, threads // instruction.threads)
            if instruction
            else ((1, 1), threads)
        )

        def arranged(rows: int) -> "Fragments":
            units = rows, count // rows
            down, across = (ceil_div(sizes[i], shape[i] * units[i]) for i in (0, 1))
            return cls(instruction, units, (down, across))

        # The fewest accumulators, and then the fewest elements of the factors to load for them.
        options = (arranged(rows) for rows in range(1, count + 1) if count % rows == 0)
        return min(
            options, key=lambda x: (x.slots, x.repeats[0] * shape[0] + x.repeats[1] * shape[1])
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.instruction.shape if self.instruction else (1, 1, 1)

    @property
    def unit_threads(self) -> int:
        return self.instruction.threads if self.instruction else 1

    @property
    def items(self) -> int:
        """The accumulators that one thread has for one repeat."""
        return self.shape[0] * self.shape[1] // self.unit_threads

    @property
    def slots(self) -> int:
        return self.repeats[0] * self.repeats[1] * self.items

    def extent(self, side: int) -> int:
        """The rows (0) or the columns (1) that it covers."""
        return self.repeats[side] * self.units[side] * self.shape[side]

    def origin(self, side: int, thread: Expr, repeat: Expr | int) -> Expr:
        """The first row (0) or column (1) of what a thread's unit computes in one repeat."""
        unit = thread // self.unit_threads
        place = unit % self.units[1] if side else unit // self.units[1]
        return (place + repeat * self.units[side]) * self.shape[side]

    def locate(self, thread: Expr, slot: Expr) -> tuple[Expr, Expr]:
        """The row and the column of one of a thread's accumulators."""
        repeat, across = slot // self.items, self.repeats[1]
        row, column = (
            self.origin(0, thread, repeat // across),
            self.origin(1, thread, repeat % across),
        )
        if self.instruction is None:
            return row, column
        down, right = self.instruction.result(thread % self.unit_threads, slot % self.items)
        return row + down, column + right


def factors(dot: ir.Dot) -> tuple[ir.Value, ir.Value]:
    """The two, in the types that the kernel gave them."""
    return dot.operands[0], dot.operands[1].operands[0]


def _takes(instruction: MatrixInstruction, dot: ir.Dot) -> bool:
    dtypes = {factor.dtype for factor in factors(dot)}
    return dtypes == {instruction.operand} and dot.dtype is instruction.accumulator
