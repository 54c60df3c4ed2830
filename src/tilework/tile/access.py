"""Which way a kernel's loads and stores run through memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from tilework.tile import ir
from tilework.tile.bounds import Bounds

Access: TypeAlias = tuple[ir.View, tuple[ir.Value, ...]]


def contiguous_axis(view: ir.View, index: Sequence[ir.Value]) -> ir.Axis | None:
    """The axis along which an access is likely to touch neighbours."""
    for value, size, stride in reversed(
        [*zip(index, view.shape, view.layout.strides, strict=True)]
    ):
        step = stride.step if stride.panel == 1 else stride.step_in_panel
        if value.axes and (size != 1 or view.dtype.is_packed) and step == 1:
            return _unit_axis(value)
    return None


def contiguous_axes(statements: Iterable[ir.Statement]) -> Iterator[ir.Axis | None]:
    """A vote for each load, and two for each write, which loses more by being scattered."""
    for statement in statements:
        if isinstance(statement, ir.Load):
            yield contiguous_axis(statement.view, statement.operands)
        elif isinstance(statement, ir.Store):
            yield from [contiguous_axis(write.view, write.index) for write in statement.writes] * 2


def plain_accesses(statements: Iterable[ir.Statement]) -> Iterator[Access]:
    """The loads and writes of whole bytes whose indices come from no tile in memory."""
    for x in statements:
        writes = [(w.view, w.index) for w in x.writes] if isinstance(x, ir.Store) else []
        for view, index in [(x.view, x.operands)] if isinstance(x, ir.Load) else writes:
            if not view.dtype.is_packed and all(map(is_arithmetic, index)):
                yield view, index


def is_arithmetic(index: ir.Value) -> bool:
    """Whether it follows from positions and scalars."""
    if isinstance(index, ir.Apply):
        return not index.axes or all(map(is_arithmetic, index.operands))
    return not index.axes or isinstance(index, ir.Index)


def main_axes(kernel: ir.Kernel, bounds: Bounds) -> list[ir.Axis | None]:
    """The votes of the accesses with the most axes, which touch the most memory."""
    ranks = {
        x: sum(bounds.length(axis) != 1 for axis in x.axes)
        for x in kernel.statements()
        if isinstance(x, ir.Load | ir.Store)
    }
    most = max(ranks.values(), default=0)
    return list(contiguous_axes(x for x, rank in ranks.items() if rank == most))


def _unit_axis(index: ir.Value) -> ir.Axis | None:
    match index:
        case ir.Index(axes=(axis,)):
            return axis
        case ir.Apply(name="add" | "subtract" | "xor", operands=(a, b)):
            return _unit_axis(b) or _unit_axis(a)
        case ir.Apply(name="remainder", operands=(a, _)):
            return _unit_axis(a)
    return None
