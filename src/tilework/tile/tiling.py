"""The default schedule: tile sizes from each axis' role, with no search."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from tilework.tile import ir
from tilework.tile.bounds import Bounds
from tilework.tile.targets import Blocking, Schedule

# Tiles of a last axis come in multiples of this, so that they hold whole vectors and blocks.
_ALIGNMENT = 64


@dataclass(frozen=True)
class Tiling:
    """A kernel's schedule."""

    grid: Schedule
    # The most elements in a tile of each axis. A whole axis of unbounded length has no entry.
    sizes: Mapping[ir.Axis, int]
    # The axes whose elements are spread over threads.
    threads: Mapping[ir.Axis, Schedule]


def choose_tiling(kernel: ir.Kernel, blocking: Blocking) -> Tiling:
    bounds = Bounds(kernel)
    axes = kernel.axes()
    wanted: dict[ir.Axis, int] = {}
    shared = [axis for axis in kernel.grid if axis.size != 1][-2:]
    for dot in (s for s in kernel.statements() if isinstance(s, ir.Dot)):
        shared = list(dot.axes)
        wanted |= zip(dot.axes, (blocking.rows, blocking.columns), strict=True)
        wanted.setdefault(dot.axis, _depth(dot, bounds, blocking))

    alignment = math.lcm(_ALIGNMENT, *kernel.block_groups())
    sizes: dict[ir.Axis, int] = {}
    # What is left of a tile's elements goes to inner axes first. Sibling axes share one budget.
    inner = [bounds.length(axis) for axis in axes if axis not in kernel.grid]
    budget = blocking.elements // max((n or blocking.elements for n in inner), default=1)
    for axis in reversed(axes):
        length = bounds.length(axis)
        if axis.whole:
            size = length
        elif axis.size or axis in wanted:
            size = axis.size or wanted[axis]
        elif axis not in kernel.grid:
            size = blocking.elements
        else:
            is_innermost = axis is axes[-1] or _has_blocks(kernel, axis)
            size = _round_up(max(budget, 1), alignment if is_innermost else 1)
            budget //= max(min(size, length or size), 1)
        if size is not None:
            # An empty axis keeps its aligned size, which code for packed types relies on.
            sizes[axis] = max(size if axis.size else min(size, length or size), 1)

    threads = {}
    if blocking.threads and len(shared) == len(blocking.threads):
        threads = dict(zip(shared, blocking.threads, strict=True))
    return Tiling(blocking.grid, sizes, threads)


def _depth(dot: ir.Dot, bounds: Bounds, blocking: Blocking) -> int:
    """Packed weights need no staging, so one thread can take their whole depth at once."""
    is_packed = packed_view(dot.operands[1].operands[0]) is not None and blocking.threads is None
    return (is_packed and bounds.length(dot.axis)) or blocking.depth


def packed_view(value: ir.Value) -> ir.View | None:
    """The view in panels that `value` is loaded from, if it is."""
    match value:
        case ir.Load(view=view) if view.packing:
            return view
        case ir.Decoded(fields={"words": view}) if view.packing:
            return view
    return None


def _has_blocks(kernel: ir.Kernel, axis: ir.Axis) -> bool:
    return any(isinstance(s, ir.BlockReduce) and s.axis is axis for s in kernel.statements())


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
