"""The default schedule: tile sizes from each axis' role, with no search."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilework.ir import Dim, is_nonnegative, round_up
from tilework.tile import ir
from tilework.tile.access import main_axes
from tilework.tile.bounds import Bounds
from tilework.tile.dot_tiling import dot_sizes
from tilework.tile.targets import Blocking, Schedule

# Tiles of a last axis come in multiples of this, so that they hold whole vectors and blocks.
_ALIGNMENT = 64
_MOST_RUNS = 8
# One thread sums this many long rows side by side, if there are enough for many tasks.
STREAMS, _MANY_ROWS = 4, 64
# Up to this many rows, a product is bound by reading its weights. A group then takes a few columns
# of one row, at their whole depth.
_FEW_ROWS, _THIN_COLUMNS, _ANY_DEPTH = 4, 4, 1 << 30


@dataclass(frozen=True)
class Tiling:
    """A kernel's schedule."""

    grid: Schedule
    # The most elements in a tile of each axis. A whole axis of unbounded length has no entry.
    sizes: Mapping[ir.Axis, int]
    group: Schedule | None = None
    subgroup: Schedule | None = None
    stages: int = 1
    # Whether the threads of a group split each dot's shared axis, rather than its results.
    splits_depth: bool = False
    uses_matrix_unit: bool = False
    # It serves only the runs in which this is not negative.
    guard: Dim = 0


def choose_tilings(
    kernel: ir.Kernel, blocking: Blocking, uses_matrix_unit: bool = False
) -> list[Tiling]:
    """Schedules of which exactly one serves each run. A group takes few rows another way."""
    bounds, dots = Bounds(kernel), [s for s in kernel.statements() if isinstance(s, ir.Dot)]
    sizes = _sizes(kernel, bounds, blocking, dot_sizes(kernel, bounds, blocking))
    threads = blocking.group, blocking.subgroup
    wide = Tiling(
        blocking.grid, sizes, *threads, blocking.stages, uses_matrix_unit=uses_matrix_unit
    )
    if blocking.group is None or {dot.axes for dot in dots} != {kernel.grid[-2:]}:
        return [wide]
    rows, columns = kernel.grid[-2:]
    count, most = bounds.of(rows.stop)
    if count is None or count != most:
        return [wide]
    wanted = {rows: 1, columns: _THIN_COLUMNS, **{dot.axis: _ANY_DEPTH for dot in dots}}
    thin = Tiling(
        blocking.grid, _sizes(kernel, bounds, blocking, wanted), *threads, splits_depth=True
    )
    both = replace(thin, guard=_FEW_ROWS - count), replace(wide, guard=count - _FEW_ROWS - 1)
    return [tiling for tiling in both if not is_nonnegative(-1 - tiling.guard)]


def _sizes(
    kernel: ir.Kernel, bounds: Bounds, blocking: Blocking, wanted: Mapping[ir.Axis, int]
) -> dict[ir.Axis, int]:
    axes = kernel.axes()
    alignment = math.lcm(_ALIGNMENT, *kernel.block_groups())
    sizes: dict[ir.Axis, int] = {}
    votes = Counter(() if wanted else main_axes(kernel, bounds))
    # The axes that run through memory, the busiest first.
    runs = [axis for axis, _ in votes.most_common() if axis and bounds.length(axis) != 1]
    # A loop across runs takes only as many at once as a prefetcher follows.
    longest_loop = _MOST_RUNS if runs and runs[0] in kernel.grid else blocking.elements
    # What is left of a tile's elements goes to inner axes first. Sibling axes share one budget.
    inner = [
        min(bounds.length(axis) or math.inf, math.inf if axis.whole else axis.size or longest_loop)
        for axis in axes
        if axis not in kernel.grid
    ]
    budget = int(blocking.elements // max(inner, default=1))
    is_streamed = blocking.group is None and any(
        not (axis.whole or axis in kernel.grid) for axis in runs[:1]
    )
    for axis in dict.fromkeys([*runs, *reversed(axes)]):
        length = bounds.length(axis)
        if axis.whole:
            size = length
        elif axis.size:
            size = axis.size
        elif axis in wanted:
            size = round_up(wanted[axis], alignment if _holds_blocks(kernel, axis) else 1)
        elif axis not in kernel.grid:
            size = longest_loop
        else:
            share = budget
            if axis in [each for each in runs if each in kernel.grid][:-1]:
                # The tile of a transpose is about square.
                share = math.isqrt(budget) // _ALIGNMENT * _ALIGNMENT
            elif length is None and runs == [axis] and len(kernel.grid) > 1 and not inner:
                # The rows may turn out to be short, so a tile takes several.
                share = budget // 8
            elif is_streamed and axis not in runs and (length or 0) >= _MANY_ROWS:
                share = round_up(max(share, 1), STREAMS)
            is_aligned = axis is axes[-1] or axis in runs or _holds_blocks(kernel, axis)
            size = round_up(max(share, 1), alignment if is_aligned else 1)
            budget //= max(min(size, length or size), 1)
        if size is not None:
            # An empty axis keeps its aligned size, which code for packed types relies on.
            sizes[axis] = max(size if axis.size else min(size, length or size), 1)
    return sizes


def _holds_blocks(kernel: ir.Kernel, axis: ir.Axis) -> bool:
    return any(isinstance(s, ir.BlockReduce) and s.axis is axis for s in kernel.statements())
