"""The tile sizes that a kernel's dots ask for."""

from tilework.tile import ir
from tilework.tile.bounds import Bounds
from tilework.tile.targets import Blocking


def dot_sizes(dots: list[ir.Dot], bounds: Bounds, blocking: Blocking) -> dict[ir.Axis, int]:
    wanted: dict[ir.Axis, int] = {}
    for dot in dots:
        wanted |= zip(dot.axes, (blocking.rows, blocking.columns), strict=True)
        wanted.setdefault(dot.axis, _depth(dot, bounds, blocking))
    return wanted


def _depth(dot: ir.Dot, bounds: Bounds, blocking: Blocking) -> int:
    """Packed weights need no staging, so one thread can take their whole depth at once."""
    is_packed = packed_view(dot.operands[1].operands[0]) is not None and blocking.group is None
    return (is_packed and bounds.length(dot.axis)) or blocking.depth


def packed_view(value: ir.Value) -> ir.View | None:
    """The view in panels that `value` is loaded from, if it is."""
    match value:
        case ir.Load(view=view) if view.packing:
            return view
        case ir.Decoded(fields={"words": view}) if view.packing:
            return view
    return None
