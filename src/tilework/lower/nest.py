"""The loops over a tile's elements: in vectors on one thread, or spread over a group's threads."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from tilework.dtypes import DType
from tilework.errors import CompileError
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import ROW_ALIGNMENT, Frame, Point
from tilework.lower.placement import Holder
from tilework.tile import ImplementationType, Space, ir

# The same on every instruction set, which splits vectors as it must, so all reduce in one order.
_LANES = 16


class Nest:
    """Computes `roots` at each point that it visits. A value stays out of loops it can."""

    def __init__(
        self,
        frame: Frame,
        roots: Iterable[ir.Value],
        axes: ir.Axes,
        written: Sequence[ir.Axis | None] = (),
    ) -> None:
        self._frame = frame
        self._needed = frame.needed(roots)
        self.vector_axis, self.lanes = self._choose_vector(axes, written)

    def _choose_vector(
        self, axes: ir.Axes, written: Sequence[ir.Axis | None]
    ) -> tuple[ir.Axis | None, int]:
        frame = self._frame
        has_vectors = frame.placement.target.implementation_type is ImplementationType.VECTOR
        blocks = {(v.axis, v.group) for v in self._needed if isinstance(v, ir.BlockReduce)}
        if blocks:
            axis, group = blocks.pop()
            if blocks or not has_vectors or ROW_ALIGNMENT % group:
                raise CompileError(f"This target cannot encode blocks of {group} elements here.")
            return axis, max(group, _LANES)
        # Vectors run along the axis on which most accesses are contiguous.
        votes = Counter(written)
        for value in self._needed:
            holder = value.variable if isinstance(value, ir.Read) else value
            if holder in frame.placement.homes:
                votes[frame.placement.homes[holder].axes[-1]] += 1
            elif isinstance(value, ir.Load) and value.axes:
                votes[contiguous_axis(value.view, value.operands)] += 1
        wide = [axis for axis in axes if frame.placement.tiling.sizes.get(axis) != 1] or axes
        if not wide or not has_vectors:
            return None, 1
        return max(reversed(wide), key=lambda axis: (votes[axis], axis is wide[-1])), _LANES

    def spread(self, axes: ir.Axes) -> Iterator[Point]:
        """Visit each element once, in whichever thread it falls to."""
        placement, code = self._frame.placement, self._frame.code
        axes = tuple(sorted(axes, key=lambda axis: axis is self.vector_axis))
        if placement.owns(axes):
            yield from self.visit(axes, Point(), is_spread=True)
            return
        # The group's threads split the elements in order, so neighbours touch neighbours.
        thread, count = ex.lift(0), 1
        for facts in sorted(placement.threads.values(), key=lambda facts: facts.spatial_axis):
            thread, count = thread + _thread(facts.spatial_axis) * count, count * (facts.size or 1)
        lengths = [self._frame.spans[axis].length for axis in axes]
        schedule = next(iter(placement.tiling.threads.values()))
        with code.loop(thread, math.prod(lengths, start=ex.lift(1)), count, schedule) as element:
            point = Point()
            for axis, length in zip(reversed(axes), reversed(lengths), strict=True):
                point, element = point.at(axis, element % length), element // length
            yield from self.visit((), point)

    def visit(self, axes: ir.Axes, point: Point, is_spread: bool = False) -> Iterator[Point]:
        """Loop over `axes`. A ragged vector loop gives two points: whole vectors, then the rest."""
        frame = self._frame
        for value in self._needed:
            if all(axis in point.offsets for axis in value.axes):
                frame.visit(value, point)
        if not axes:
            yield point
            return
        for inner in self._step(axes[0], point, is_spread):
            yield from self.visit(axes[1:], inner, is_spread)

    def _step(self, axis: ir.Axis, point: Point, is_spread: bool) -> Iterator[Point]:
        code, placement = self._frame.code, self._frame.placement
        length, lanes = self._frame.spans[axis].length, self.lanes
        if is_spread and (facts := placement.threads.get(axis)):
            first, schedule = _thread(facts.spatial_axis), placement.tiling.threads[axis]
            with code.loop(first, length, facts.size or 1, schedule) as offset:
                yield point.at(axis, offset)
        elif axis is not self.vector_axis:
            with code.loop(0, length) as offset:
                yield point.at(axis, offset)
        else:
            rest = length % lanes
            whole = length if ex.known(rest) == 0 else length // lanes * lanes
            if ex.known(whole) != 0:
                with code.loop(0, whole, lanes) as offset:
                    yield point.at(axis, ex.ramp(offset, 1, lanes))
            if ex.known(rest) != 0:
                mask = ex.constant(tuple(range(lanes)), DType.INT32) < ex.cast(rest, DType.INT32)
                with code.when(rest > 0):
                    yield point.at(axis, ex.ramp(whole, 1, lanes), mask)


def _thread(spatial_axis: int) -> Expr:
    return ex.operation("thread_index", ir.INDEX, attribute=spatial_axis)


def contiguous_axis(view: ir.View, index: Sequence[ir.Value]) -> ir.Axis | None:
    """The axis along which an access is likely to touch neighbours."""
    for value, stride in zip(reversed(index), reversed(view.layout.strides), strict=True):
        if value.axes and (stride.step if stride.panel == 1 else stride.step_in_panel) == 1:
            return _unit_axis(value)
    return None


def _unit_axis(index: ir.Value) -> ir.Axis | None:
    match index:
        case ir.Index(axes=(axis,)):
            return axis
        case ir.Apply(name="add", operands=(a, b)):
            return _unit_axis(b) or _unit_axis(a)
        case ir.Apply(name="subtract" | "remainder", operands=(a, _)):
            return _unit_axis(a)
    return None


@contextmanager
def filling(frame: Frame, holder: Holder) -> Iterator[None]:
    """Fence the writing of a shared tile: its last readers must finish, and its next ones wait."""
    placement = frame.placement
    is_fenced = placement.homes[holder].space is not Space.REGISTER and any(
        facts.needs_barrier for facts in placement.threads.values()
    )
    if is_fenced:
        frame.code.barrier()
    yield
    if is_fenced:
        frame.code.barrier()


def fill(frame: Frame, holder: Holder, value: ir.Value) -> None:
    """Compute `value` into the home of `holder`."""
    axes = frame.placement.homes[holder].axes
    with filling(frame, holder):
        for point in Nest(frame, [value], axes, axes[-1:] * 2).spread(axes):
            frame.keep(holder, point, point.values[value])
