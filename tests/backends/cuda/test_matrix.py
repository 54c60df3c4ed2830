"""The records against NVIDIA's descriptions. The interpreter believes them, so it cannot tell."""

from itertools import product

import numpy as np
import pytest
from conformance import name_of

from tilework.backends.cuda.matrix import MMA, MMA_FP8, WGMMA, descriptor_strides
from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower.loops import Memory, SharedMatrix
from tilework.lower.scratchpad import SharedTile


@pytest.mark.parametrize("instruction", [*MMA, *MMA_FP8], ids=name_of)
def test_mma_fragments_are_those_of_the_ptx_manual(instruction):
    """By its sections on the matrix fragments of `mma.m16n8k16` and `mma.m16n8k32`."""
    for lane in range(32):
        group, member = lane >> 2, lane % 4
        if instruction.operand.bits == 16:
            rows = [group if i < 2 or 4 <= i < 6 else group + 8 for i in range(8)]
            columns = [member * 2 + (i & 1) + (8 if i >= 4 else 0) for i in range(8)]
            depths = [member * 2 + (i & 1) + (8 if i >= 2 else 0) for i in range(4)]
        else:
            rows = [group if i < 4 or 8 <= i < 12 else group + 8 for i in range(16)]
            columns = [member * 4 + (i & 3) + (16 if i >= 8 else 0) for i in range(16)]
            depths = [member * 4 + (i & 3) + (16 if i >= 4 else 0) for i in range(8)]
        for i, place in enumerate(zip(rows, columns, strict=True)):
            assert instruction.lhs(lane, i) == place
        for i, depth in enumerate(depths):
            assert instruction.rhs(lane, i) == (group, depth)
        for i in range(4):
            row = group if i < 2 else group + 8
            assert instruction.result(lane, i) == (row, member * 2 + (i & 1))


def position(index, shape, strides):
    """A mode of a layout in the notation of CuTe, whose first coordinate runs fastest."""
    return np.dot(np.unravel_index(index, shape, order="F"), strides)


@pytest.mark.parametrize("instruction", WGMMA, ids=name_of)
def test_wgmma_accumulators_are_where_cutlass_has_them(instruction):
    """The manual has only a figure. CUTLASS's `CLayout_64xN` gives row + 64 * column."""
    columns = instruction.shape[1]
    for thread, item in product(range(128), range(columns // 2)):
        place = position(thread, (4, 8, 4), (128, 1, 16))
        place += position(item, (2, 2, columns // 8), (64, 8, 512))
        assert instruction.result(thread, item) == (place % 64, place // 64)


@pytest.mark.parametrize(
    ("dtype", "is_transposed"), [(DType.BF16, False), (DType.BF16, True), (DType.INT8, False)]
)
def test_a_descriptor_finds_each_element_where_staging_put_it(dtype, is_transposed):
    """By the manual's "Matrix Descriptor Format", and its "Canonical Layouts" without swizzling."""
    rows, depth = object(), object()
    sizes = {depth: 96, rows: 64} if is_transposed else {rows: 64, depth: 96}
    tile = SharedTile(Memory("tile"), dtype, sizes, is_chunked=True)
    factor = SharedMatrix(tile.memory, ex.lift(0), *map(tile.stride, (depth, rows)), is_transposed)
    descriptor, t = descriptor_strides(factor), 128 // dtype.bits
    assert descriptor & ~(0x3FFF << 16 | 0x3FFF << 32) == 0
    leading, stride = ((descriptor >> bit & 0x3FFF) * t for bit in (16, 32))
    if is_transposed:
        across, along = ((t, 1, 64 // t), (1, t, stride)), ((8, 2), (t, leading))
    else:
        across, along = ((8, 8), (t, stride)), ((t, 2), (1, leading))
    for m, k in product(range(64), range(2 * t)):
        staged = tile.address({rows: ex.lift(m), depth: ex.lift(k)}).position
        assert ex.known(staged) == position(m, *across) + position(k, *along)
