"""The tile sizes that a kernel's dots ask for."""

import math
from collections import Counter
from dataclasses import replace

from tilework.ir import ceil_div, round_up
from tilework.tile import ir
from tilework.tile.access import contiguous_axes
from tilework.tile.bounds import Bounds
from tilework.tile.targets import Blocking, ProductBlocking

# Every register block's height divides the first of these, or nearly, and its width the second.
_ROWS, _COLUMNS = 12, 64
# Up to this many rows, a product is bound by reading its right factor, which is not used again.
FEW_ROWS = 6
# The rows of that factor that are then read side by side, and how far along each.
_STREAMS, _STREAM_LENGTH = 8, 2048
# Up to this many rows, staging that factor takes about as long as multiplying it.
_SHORT = 128
# Linked dots stage their right factors for each tile of rows, and rescale for each of columns.
_LINKED_ROWS, _LINKED_COLUMNS = 264, 256
# With rows enough for this many tasks, each takes panels up to this many weights.
_MANY_TASKS, _SHALLOW_WEIGHTS = 8, 8192
# What a length that is not yet known is taken for.
_UNKNOWN_LENGTH = 1024


def dot_sizes(kernel: ir.Kernel, bounds: Bounds, blocking: Blocking) -> dict[ir.Axis, int]:
    wanted: dict[ir.Axis, int] = {}
    for dot in kernel.statements():
        if not isinstance(dot, ir.Dot):
            continue
        sizes = blocking.rows, blocking.columns, blocking.depth
        packed = packed_view(dot.operands[1].operands[0])
        if packed and packed.packing and blocking.group is None:
            sizes = _packed_sizes(dot, packed.packing.panel, bounds, blocking)
        elif blocking.product and dot.axes == kernel.grid[-2:]:
            batches = math.prod(bounds.length(axis) or 1 for axis in kernel.grid[:-2])
            sizes = _product_sizes(dot, batches, bounds, blocking.product)
        elif blocking.product and link_axis(kernel):
            sizes = *_linked_sizes(kernel, dot, bounds, blocking), blocking.depth
        wanted |= zip(dot.axes, sizes, strict=False)
        wanted.setdefault(dot.axis, sizes[2])
    return wanted


def _packed_sizes(
    dot: ir.Dot, panel: int, bounds: Bounds, blocking: Blocking
) -> tuple[int, int, int]:
    """Packed weights need no staging, so a task can be one panel at its whole depth."""
    rows, depth = bounds.length(dot.axes[0]) or blocking.rows, bounds.length(dot.axis)
    down, columns = ceil_div(rows, blocking.rows), panel
    if depth and down >= _MANY_TASKS:
        # A shallow product is bound by writing its results, which goes faster in longer runs.
        columns *= max(_SHALLOW_WEIGHTS // (depth * panel), 1)
    return _share(rows, down, 6), columns, depth or blocking.depth


def link_axis(kernel: ir.Kernel) -> ir.Axis | None:
    """The loop that takes one dot's columns and another's terms, as attention's over its keys."""
    dots = [x for x in kernel.statements() if isinstance(x, ir.Dot)]
    links = {dot.axes[1] for dot in dots} & {dot.axis for dot in dots if not dot.axis.whole}
    return links.pop() if len(links) == 1 else None


def _linked_sizes(
    kernel: ir.Kernel, dot: ir.Dot, bounds: Bounds, blocking: Blocking
) -> tuple[int, int]:
    assert blocking.product is not None
    rows, columns = map(bounds.length, dot.axes)
    if any(isinstance(x, ir.Reduce) and x.axis is dot.axes[0] for x in kernel.statements()):
        # The loop ends at a diagonal, beyond which a large tile would mostly lie.
        return blocking.rows, blocking.columns
    batches = math.prod(bounds.length(axis) or 1 for axis in kernel.grid[:-1])
    parts = ceil_div(blocking.product.tasks, batches) if dot.axes[0] in kernel.grid else 1
    most = min(max(ceil_div(rows or _UNKNOWN_LENGTH, parts), 4 * _ROWS), _LINKED_ROWS)
    return _even_share(rows, most, 6), _even_share(columns, _LINKED_COLUMNS, 16)


def _even_share(length: int | None, most: int, multiple: int) -> int:
    length = length or most
    return _share(length, ceil_div(length, most), multiple)


def _product_sizes(
    dot: ir.Dot, batches: int, bounds: Bounds, most: ProductBlocking
) -> tuple[int, int, int]:
    """Each factor is staged once for each tile of the other, so tiles are as large as can be."""
    rows, columns, depth = (
        bounds.length(axis) or _UNKNOWN_LENGTH for axis in (*dot.axes, dot.axis)
    )
    lhs, (rhs,) = dot.operands[0], dot.operands[1].operands
    tasks = ceil_div(most.tasks, batches)
    if rows <= FEW_ROWS:
        if grain(rhs) is dot.axes[1]:
            across = round_up(ceil_div(columns, _STREAM_LENGTH), min(tasks, 2))
            return rows, _share(columns, across, _COLUMNS), _STREAMS
        return rows, _COLUMNS, _STREAM_LENGTH
    if None in map(bounds.length, dot.axes):
        # The product may turn out to be small, and must then still be several tasks.
        most = replace(most, rows=most.rows // 4, columns=most.columns // 2)
    if not dot.axis.whole and rows <= _SHORT and grain(rhs) is dot.axes[1]:
        # Staging takes much of the time, and goes faster along longer runs of memory.
        most = _wider(most, 4)
    elif not dot.axis.whole and grain(lhs) is dot.axes[0]:
        # More columns share the cost of reading the left factor against its grain.
        most = _wider(most, 2)
    # A shallow product is bound by writing its results, which should not leave the cache first.
    down = ceil_div(rows, min(most.rows, max(2 * depth, 4 * _ROWS)))
    across = ceil_div(columns, most.columns)
    # An odd number of tasks would leave threads idle at the end.
    while down * across < tasks or (down * across * batches) % 2:
        if columns // across >= max(rows // down // 2, 2 * _COLUMNS):
            across += 1
        elif rows // down >= 4 * _ROWS:
            down += 1
        else:
            break
    deepest = most.depth_bytes // max(lhs.dtype.alignment, rhs.dtype.alignment)
    return (
        _share(rows, down, _ROWS),
        _share(columns, across, _COLUMNS),
        _share(depth, ceil_div(depth, deepest), _COLUMNS),
    )


def _wider(tile: ProductBlocking, times: int) -> ProductBlocking:
    return replace(tile, columns=tile.columns * times, depth_bytes=tile.depth_bytes // times)


def _share(length: int, parts: int, multiple: int) -> int:
    return round_up(ceil_div(length, parts), multiple)


def grain(factor: ir.Value) -> ir.Axis | None:
    """The axis along which most of the loads behind `factor` run through memory."""
    behind = [factor]
    for value in behind:
        if not isinstance(value, ir.Load | ir.Dot | ir.Reduce):
            behind += [x for x in dict.fromkeys(value.operands) if x not in behind]
    votes = Counter(axis for axis in contiguous_axes(behind) if axis)
    return max(votes, key=votes.__getitem__, default=None)


def runs_along(load: ir.Value, axis: ir.Axis) -> bool:
    """Whether this is a load, in which neighbours along `axis` are neighbours in memory."""
    if not isinstance(load, ir.Load) or not load.operands:
        return False
    *others, last = load.operands
    stride = load.view.layout.strides[-1]
    if isinstance(last, ir.Apply) and last.name == "add":
        start, last = last.operands
        others.append(start)
    return (
        isinstance(last, ir.Index)
        and last.axis is axis
        and stride.step == stride.panel == 1
        and not any(axis in other.axes for other in others)
    )


def lies_in_words(load: ir.Value, shared: ir.Axis, columns: ir.Axis, depth: int) -> bool:
    """Whether this is a load of runs of `depth` along `shared`, side by side along `columns`."""
    if not isinstance(load, ir.Load) or not load.operands:
        return False
    *others, last = load.operands
    match last:
        case ir.Apply(name="add", operands=(ir.Apply(name="add", operands=(line, word)), place)):
            stride = load.view.layout.strides[-1]
            return (
                stride.step == stride.panel == 1
                and _is_scaled(place, "remainder", shared, depth)
                and _is_scaled(word, "multiply", columns, depth)
                and isinstance(line, ir.Apply)
                and line.axes == (shared,)
                and _is_scaled(line.operands[0], "floor_divide", shared, depth)
                and not any(other.axes for other in (*others, *line.operands[1:]))
            )
    return False


def _is_scaled(value: ir.Value, name: str, axis: ir.Axis, number: int) -> bool:
    """Whether it is the operation `name` on the index of `axis` and `number`."""
    match value:
        case ir.Apply(operands=(ir.Index() as index, ir.Constant() as constant)):
            return (value.name, index.axis, constant.value) == (name, axis, number)
    return False


def packed_view(value: ir.Value) -> ir.View | None:
    """The view in panels that `value` is loaded from, if it is."""
    match value:
        case ir.Load(view=view) if view.packing:
            return view
        case ir.Decoded(fields={"words": view}) if view.packing:
            return view
    return None
