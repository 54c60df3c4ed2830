"""Reductions by teams of a group's threads. A thin product is one of them."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from tilework.dtypes import DType
from tilework.ir import ceil_div
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.frame import Point
from tilework.lower.instructions import multiply_add
from tilework.lower.memory import Address, load, store
from tilework.lower.placement import Holder
from tilework.tile import ir

if TYPE_CHECKING:
    from tilework.lower.group import GroupFrame

# The neighbours that a thread of a thin product takes at once, which makes its loads wide.
_RUN = 8


def reduce_axis(frame: "GroupFrame", reduction: ir.Reduce) -> Expr | Holder:
    teams = _Teams(frame, reduction.axes, reduction.axis, frame.spans[reduction.axis].length)
    cell = (
        None
        if reduction.axes
        else Address(frame.allocate_shared(reduction.dtype, 1), reduction.dtype, ex.lift(0))
    )
    with frame.fenced():
        for point, total in teams.reduce(reduction.name, reduction.dtype, _adder(frame, reduction)):
            if cell:
                store(frame.code, cell, total, None)
            else:
                frame.keep(reduction, point, total)
    return load(frame.code, cell, None) if cell else reduction


def reduce_blocks(frame: "GroupFrame", reduction: ir.BlockReduce) -> None:
    axis, group = reduction.axis, reduction.group
    teams = _Teams(frame, reduction.axes, axis, ex.lift(group), {axis: group})
    with frame.fenced():
        for point, total in teams.reduce(reduction.name, reduction.dtype, _adder(frame, reduction)):
            frame.keep(reduction, point, total)


def _adder(
    frame: "GroupFrame", reduction: ir.Reduce | ir.BlockReduce
) -> Callable[[Expr, Point], Expr]:
    return lambda total, at: ex.apply(
        reduction.name, total, frame.element(reduction.operands[0], at)
    )


def split_dot(frame: "GroupFrame", dot: ir.Dot, result: Holder, from_zero: bool) -> None:
    """The driver for few rows: a team splits the shared axis, and reads each weight where it is."""

    def add(total: Expr, point: Point) -> Expr:
        lhs, rhs = (ex.cast(frame.element(x, point), dot.dtype) for x in dot.operands[:2])
        return multiply_add(total, lhs, rhs)

    length = frame.spans[dot.axis].length
    teams = _Teams(frame, dot.axes, dot.axis, length, run=math.gcd(length.multiple, _RUN))
    with frame.fenced():
        for point, total in teams.reduce("add", dot.dtype, add):
            frame.keep(result, point, total if from_zero else frame.read(result, point) + total)


class _Teams:
    """Each point of `kept` gets the threads that are to spare. They split `length` on `axis`."""

    def __init__(
        self,
        frame: "GroupFrame",
        kept: ir.Axes,
        axis: ir.Axis,
        length: Expr,
        steps: Mapping[ir.Axis, int] | None = None,
        run: int = 1,
    ) -> None:
        self._frame, self._axis, self._length, self._run = frame, axis, length, run
        self._steps = steps or {}
        self._sizes = {each: frame.tiling.sizes[each] for each in kept}
        self._counts = {a: ceil_div(size, self._steps.get(a, 1)) for a, size in self._sizes.items()}
        self._points = math.prod(self._counts.values())
        longest = ex.known(length) or frame.tiling.sizes.get(axis, math.inf)
        self._size = 1
        while 2 * self._size * self._points <= frame.threads.count and self._size * run < longest:
            self._size *= 2

    def reduce(
        self, name: str, dtype: DType, add: Callable[[Expr, Point], Expr]
    ) -> Iterator[tuple[Point, Expr]]:
        """Gives each point and its total, in the one thread that has it."""
        frame, code, size = self._frame, self._frame.code, self._size
        thread, axis = frame.threads.index, self._axis
        member = thread % size
        with code.loop(0, self._points, frame.threads.count // size) as first:
            number = first + thread // size
            point = frame.unravel(number, self._counts, self._steps)
            inside = frame.inside(point, self._sizes)
            is_active = (
                number < self._points if inside is None else inside & (number < self._points)
            )
            total = code.register(ex.constant(ir.identity(name, dtype), dtype))
            with (
                code.when(is_active),
                code.loop(member * self._run, self._length, size * self._run) as k,
            ):
                # Setting the register once puts all of a run's loads first, where they can merge.
                partial = code.get(total)
                for step in range(self._run):
                    at = Point({**point.offsets, axis: k + step + point.offsets.get(axis, 0)})
                    partial = add(partial, at)
                code.set(total, partial)
            for result in self._combine(name, code.get(total), is_active & ex.equal(member, 0)):
                yield point, result

    def _combine(self, name: str, partial: Expr, is_leader: Expr) -> Iterator[Expr]:
        """Through registers within a subgroup, and through shared memory beyond it."""
        frame, code, threads = self._frame, self._frame.code, self._frame.threads
        lanes = min(self._size, threads.subgroup)
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            partial = ex.apply(name, partial, code.exchange(partial, distance))
        if lanes == self._size:
            with code.when(is_leader):
                yield partial
            return
        partials = frame.allocate_shared(partial.dtype, threads.count // lanes)
        mine = threads.index // lanes
        with code.when(ex.equal(threads.index % lanes, 0)):
            store(code, Address(partials, partial.dtype, mine), partial, None)
        frame.barrier()
        with code.when(is_leader):
            total = code.register(partial)
            with code.loop(1, self._size // lanes) as i:
                other = load(code, Address(partials, partial.dtype, mine + i), None)
                code.set(total, ex.apply(name, code.get(total), other))
            yield code.get(total)
