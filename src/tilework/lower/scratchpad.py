"""How a tile lies in the memory that a group shares."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.loops import CHUNK_BYTES, CHUNK_ROWS, Memory
from tilework.lower.memory import Address
from tilework.tile import ir


@dataclass
class SharedTile:
    memory: Memory
    dtype: DType
    # From outermost to innermost, with their padded sizes.
    sizes: Mapping[ir.Axis, int]
    # Whether it is a matrix of small matrices, each of `CHUNK_ROWS` rows of `CHUNK_BYTES`. One of
    # those fills the banks exactly, a row of it is one copy, and matrix units read it as it is.
    is_chunked: bool = False
    # For a tile with one element for each block, the blocks' axis and length.
    blocks: tuple[ir.Axis, int] | None = None
    # Which of its copies a pipelined loop is reading or filling.
    stage: Expr | int = 0

    @property
    def elements(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.dtype.alignment

    def address(self, offsets: Mapping[ir.Axis, Expr]) -> Address:
        if self.blocks:
            axis, group = self.blocks
            offsets = {**offsets, axis: offsets[axis] // group}
        position = ex.lift(self.stage)
        if self.is_chunked:
            (outer, _), (inner, width) = self.sizes.items()
            row, column = offsets[outer], offsets[inner]
            corner = row // CHUNK_ROWS * width + column // self.chunk * self.chunk
            within = row % CHUNK_ROWS * self.chunk + column % self.chunk
            position = position * self.elements + corner * CHUNK_ROWS + within
        else:
            for axis, size in self.sizes.items():
                position = position * size + offsets[axis]
        return Address(self.memory, self.dtype, position)

    def stride(self, axis: ir.Axis) -> int:
        """The bytes from one small matrix to the next along `axis`."""
        _, (inner, width) = self.sizes.items()
        return CHUNK_ROWS * (CHUNK_BYTES if axis is inner else width * self.dtype.alignment)
