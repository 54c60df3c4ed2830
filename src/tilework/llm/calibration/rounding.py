"""Rounding a matrix to a block format with error feedback. `statistics` gives the reasoning."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tilework.tensor as tw
from tilework import tile
from tilework.dtypes import INT4_BLOCKS, INT6_BLOCKS, MXFP4, Array, BlockFormat, DType
from tilework.dtypes.formats import INT4_GRID, INT6_GRID, Grid, divide
from tilework.dtypes.scaled import MXFP4_GRID
from tilework.ir import Graph, symbol
from tilework.llm.calibration.statistics import GROUP, Feedback
from tilework.tensor import Tensor, TensorSpec
from tilework.tensor.exchange import stored_bytes
from tilework.tensor.tensor import apply
from tilework.tile import Position, Ref, Tile

GRIDS = {INT4_BLOCKS: INT4_GRID, INT6_BLOCKS: INT6_GRID, MXFP4: MXFP4_GRID}

# Rows are independent, so they lie in a vector's lanes while the kernel walks along them.
_LANES = 16


def round_rows(rows: Tensor, format: BlockFormat, feedback: Feedback, attempts: int) -> Array:
    """The stored bytes of rows[N, K], having tried `attempts` scales for each block."""
    count, inputs = rows.shape
    if count % _LANES:
        rows = tw.concat([rows, tw.broadcast_to(rows[-1], (-count % _LANES, inputs))])
    windows, blocks = feedback.factors.shape[:2]
    peaks = np.concatenate([np.linspace(*ends, attempts // 2) for ends in GRIDS[format].peaks])
    fields = _rounding_graph(format, rows.dtype)(
        rows.reshape(-1, _LANES, windows, blocks, GROUP),
        tw.asarray(feedback.order, dtype=DType.INT32),
        tw.asarray(np.argsort(feedback.order), dtype=DType.INT32),
        feedback.factors,
        tw.asarray(1 / peaks, dtype=DType.FP32),
    )
    pairs = zip(fields, format.fields, strict=True)
    columns = [stored_bytes(x).reshape(-1, field.nbytes) for x, field in pairs]
    return np.concatenate(columns, axis=1)[: count * inputs // GROUP].reshape(-1)


@functools.cache
def _rounding_graph(format: BlockFormat, dtype: DType) -> Graph:
    """Its sizes are symbols, so that it is compiled once for all of a model's matrices."""
    panels, windows, blocks = symbol("panels"), symbol("windows"), symbol("blocks")
    inputs = windows * blocks * GROUP

    def fields(
        rows: Tensor, order: Tensor, places: Tensor, factors: Tensor, ratios: Tensor
    ) -> list[Tensor]:
        rows = rows.reshape(panels, _LANES, inputs).astype(DType.FP32)
        ordered = tw.take(rows.mT, order, axis=1).reshape(panels, windows, blocks, GROUP, _LANES)
        found = _round(ordered, factors, ratios, format=format.name)
        errors = found[:, :, :, :GROUP].reshape(panels, inputs, _LANES)
        scales = found[:, :, :, GROUP].reshape(panels, windows * blocks, _LANES)
        values = rows - tw.take(errors, places, axis=1).mT
        scales = tw.take(scales, places[::GROUP] // GROUP, axis=1).mT
        items = GRIDS[format].fields(_TENSORS, values.reshape(-1, GROUP), scales.reshape(-1, 1))
        return [items[field.name] for field in format.fields]

    return tw.trace(
        fields,
        TensorSpec((panels, _LANES, windows, blocks, GROUP), dtype),
        TensorSpec((inputs,), DType.INT32),
        TensorSpec((inputs,), DType.INT32),
        TensorSpec((windows, blocks, blocks, GROUP, GROUP), DType.FP32),
        TensorSpec((symbol("attempts"),), DType.FP32),
    )


def _errors_and_scale(weights: TensorSpec, *others: TensorSpec, format: str) -> TensorSpec:
    return TensorSpec((*weights.shape[:3], GROUP + 1, _LANES), DType.FP32)


@tile.kernel
def _round_kernel(out: Ref, weights: Ref, factors: Ref, ratios: Ref, *, format: str) -> None:
    """Each block's errors, then its scale. The search starts from the peak times each ratio."""
    grid = GRIDS[BlockFormat.named(format)]
    panels, windows, blocks = weights.shape[:3]
    for g, p, n in tile.grid(windows, panels, _LANES, scalars=2):
        for b in tile.loop(blocks, size=1):
            sums = [tile.var((n,), weights[p, g, b, k, n]) for k in range(GROUP)]
            for earlier in tile.loop(b, size=1):
                for i in tile.loop(GROUP, size=1):
                    error = out[p, g, earlier, i, n]
                    for k, total in enumerate(sums):
                        total += error * factors[g, b, earlier, i, k]
            # An element's place holds its target, until that is rounded.
            targets = [total.value for total in sums]
            for k, target in enumerate(targets):
                out[p, g, b, k, n] = target
            highest = functools.reduce(tile.maximum, targets)
            lowest = functools.reduce(tile.minimum, targets)
            peak = tile.where(highest > -lowest, highest, lowest)
            terms = functools.partial(_terms, out, factors, (p, g, b), n)
            scale = _search_scale(grid, peak, terms, ratios, n)
            inverse = divide(_TILES, 1.0, scale)
            for i in tile.loop(GROUP, size=1):
                level = grid.nearest(_TILES, out[p, g, b, i, n] * inverse)
                error = weights[p, g, b, i, n] - level * scale
                out[p, g, b, i, n] = error
                for later in tile.loop(GROUP, start=i + 1, size=1):
                    out[p, g, b, later, n] += error * factors[g, b, b, i, later]
            out[p, g, b, GROUP, n] = scale


_round = tw.custom_op(_round_kernel, result=_errors_and_scale, name="calibration_round")


def _terms(targets: Ref, factors: Ref, block: Position, n: Tile) -> Iterator[tuple[Tile, Tile]]:
    """Each element's target and the cost of missing it. Written out, they compile for seconds."""
    p, g, b = block
    for k in tile.loop(GROUP, size=1):
        yield targets[p, g, b, k, n], factors[g, b, b, k, k]


def _search_scale(
    grid: Grid, peak: Tile, terms: Callable[[], Iterator[tuple[Tile, Tile]]], ratios: Ref, n: Tile
) -> Tile:
    """Each attempt takes the nearest levels, and then the scale that fits them best."""
    best, most = tile.var((n,), peak), tile.var((n,), -1.0)
    for turn in tile.loop(ratios.shape[0], size=1):
        inverse = divide(_TILES, 1.0, grid.round_scale(_TILES, peak * ratios[turn]))
        overlaps, norms = tile.var((n,), 0.0), tile.var((n,), 0.0)
        for target, cost in terms():
            level = grid.nearest(_TILES, target * inverse)
            weighted = level * cost
            overlaps += weighted * target
            norms += weighted * level
        overlap, norm = overlaps.value, norms.value
        scale = grid.round_scale(_TILES, divide(_TILES, overlap, norm))
        gain = scale * (2.0 * overlap - scale * norm)
        best.value = tile.where(gain > most.value, scale, best.value)
        most.value = tile.where(gain > most.value, gain, most.value)
    # A block that the format cannot hold gets a scale of NaN.
    found: Tile = best.value + 0.0 * grid.round_scale(_TILES, peak * ratios[0])
    return found


class _Tensors:
    """As much of a `Namespace` as `Grid.fields` needs, over tensors [blocks, GROUP]."""

    astype = staticmethod(tw.astype)
    where = staticmethod(tw.where)
    round = staticmethod(tw.round)
    minimum = staticmethod(tw.minimum)
    maximum = staticmethod(tw.maximum)

    def bitcast(self, x: Tensor, dtype: DType) -> Tensor:
        return apply("bitcast", x, dtype=dtype)

    def pack(self, codes: Tensor, bits: int) -> Tensor:
        run = 8 // bits
        return functools.reduce(tw.bitwise_or, (codes[:, i::run] << i * bits for i in range(run)))


_TILES: Any = tile
_TENSORS: Any = _Tensors()
