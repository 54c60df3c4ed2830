"""Kernels with one text share their code, so the text must show all that shapes it."""

import math

from tilework import tile
from tilework.dtypes import INT4_BLOCKS, INT8_BLOCKS, DType, Quantized
from tilework.ir import symbol
from tilework.tile import Buffer, Packing, astype

FP32, FP64 = DType.FP32, DType.FP64


def text(value=lambda x, m, n: x[m, n], shape=(8, 32), dtype=FP32, packing=None, scalars=0):
    @tile.kernel
    def fill(out, x):
        for m, n in tile.grid(8, 32, scalars=scalars):
            out[m, n] = value(x, m, n)

    out = Buffer((8, 32), FP32, writable=True)
    return tile.format_kernel(fill.trace(out, Buffer(shape, dtype, packing=packing)))


def test_a_kernel_reads_as_its_source_without_what_is_unused():
    assert text(lambda x, m, n: (tile.exp(x[m, n]), x[m, n] * 2)[1]).splitlines() == [
        "kernel fill(out, x):",
        "  view x: FP32[8, 32], strides (32, 1)",
        "  view out: FP32[8, 32], strides (32, 1)",
        "  grid i0 in 0..8, i1 in 0..32:",
        "    %0: FP32[i0, i1] = x[i0, i1]",
        "    %1: FP32[i0, i1] = multiply(%0, 2.0)",
        "    out[i0, i1] <- %1",
    ]


def test_kernels_that_differ_have_different_texts():
    def total(stop, **how):
        def value(x, m, n):
            result = tile.var((m,), 0.0)
            for k in tile.loop(stop, **how):
                result += tile.sum(x[m, k], k)
            return result.value

        return text(value)

    named_like_an_axis = symbol("i0")
    texts = [
        text(),
        text(scalars=1),
        text(shape=(8, 64)),
        text(shape=(symbol("n"), 32)),
        *(text(dtype=t) for t in (DType.BF16, Quantized(INT4_BLOCKS), Quantized(INT8_BLOCKS))),
        *(text(packing=packing) for packing in (Packing(8, 1), Packing(8, 2), Packing(1, 1))),
        text(dtype=Quantized(INT8_BLOCKS), packing=Packing(8, 4, DType.INT8)),
        text(dtype=Quantized(INT8_BLOCKS), packing=Packing(8, 4, DType.UINT8)),
        *(text(lambda *_, c=c: c) for c in (0.0, -0.0, math.nan, -math.nan, 1 / 3, 0.33333)),
        *(text(lambda *_, t=t: astype(1.0, t) < 1 + 1e-12) for t in (FP32, FP64)),
        *(text(lambda x, m, n, t=t: tile.lookup(t, n)) for t in ((1.0, 2.0), (1.0, 3.0))),
        text(lambda x, m, n: (astype(named_like_an_axis, FP32), m)[1]),
        text(lambda x, m, n: named_like_an_axis),
        text(lambda x, m, n: tile.max(x[m, n], m)),
        text(lambda x, m, n: tile.max(x[m, n], n)),
        text(lambda x, m, n: tile.min(x[m, n], n)),
        *(total(32), total(31), total(32, start=1), total(32, size=4)),
    ]
    assert len(set(texts)) == len(texts)
    assert text() == texts[0]
