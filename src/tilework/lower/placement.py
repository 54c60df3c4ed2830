"""Which tiles are kept, and where. Every other value is computed in the loops that use it."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from tilework.errors import CompileError
from tilework.lower.instructions import DotPlan, plan_dot
from tilework.tile import AxisSchedule, Level, Space, TileTarget, TileTargetRegistry, Tiling, ir
from tilework.tile.bounds import Bounds

Holder: TypeAlias = ir.Value | ir.Variable

_COSTLY = ir.MATHS_FUNCTIONS | {"divide", "sqrt"}
# A larger tile would not fit in a core's caches, where recomputing it is cheaper than keeping it.
_LARGEST_KEPT = 1 << 18


@dataclass(frozen=True)
class Home:
    """Where a tile is kept, with its axes from outermost to innermost."""

    axes: ir.Axes
    space: Space


class Placement:
    def __init__(self, kernel: ir.Kernel, tiling: Tiling, registry: TileTargetRegistry) -> None:
        target = registry.get(tiling.grid.value)
        if target is None:
            raise CompileError(f"No tile target is registered for {tiling.grid.value!r}.")
        self.target: TileTarget = target
        self.tiling = tiling
        self.bounds = Bounds(kernel)
        # The axes that a group's threads split among themselves.
        self.threads: dict[ir.Axis, AxisSchedule] = {
            axis: facts
            for axis, schedule in tiling.threads.items()
            if registry.drives_cooperative_copy(schedule) and (facts := registry.classify(schedule))
        }
        self.homes: dict[Holder, Home] = {}
        self.dots: dict[ir.Dot, DotPlan] = {}
        # The variable that a dot can accumulate in, since that is where its result goes.
        self.accumulators: dict[ir.Dot, ir.Variable] = {}

        self._statements = list(kernel.statements())
        self._positions = {statement: i for i, statement in enumerate(self._statements)}
        self._enclosing = {
            inner: loop
            for loop in self._statements
            if isinstance(loop, ir.Loop)
            for inner in ir.walk(loop.body)
        }
        self._writes = self._find_writes()
        self._encoded = {
            _without_abs(s.operands[0])
            for s in self._statements
            if isinstance(s, ir.BlockReduce) and s.name == "maximum"
        }
        self._place(kernel)

    def owns(self, axes: ir.Axes) -> bool:
        """Whether each element of a tile with these axes belongs to one thread."""
        return all(axis in axes for axis in self.threads)

    def _find_writes(self) -> dict[object, list[int]]:
        writes = defaultdict[object, list[int]](list)
        for position, statement in enumerate(self._statements):
            if isinstance(statement, ir.Assign):
                writes[statement.variable].append(position)
            elif isinstance(statement, ir.Store):
                for write in statement.writes:
                    writes[write.view.buffer].append(position)
        return writes

    def _place(self, kernel: ir.Kernel) -> None:
        """Walk backwards, so that a value is met after every statement that would compute it."""
        users = defaultdict[Holder, set[ir.Statement]](set)
        staged: dict[ir.Value, ir.Axes] = {}
        costly = self._find_costly()
        for statement in reversed(self._statements):
            computers: set[ir.Statement] = {statement}
            if isinstance(statement, ir.Value) and statement.axes:
                if statement in staged or self._is_kept(statement, users[statement], costly):
                    self._keep(statement, staged.get(statement, statement.axes), users[statement])
                else:
                    computers = users[statement]
            if isinstance(statement, ir.Dot):
                self._plan(statement, users[statement], staged)
            if isinstance(statement, ir.Read):
                users[statement.variable] |= computers
            for operand in statement.operands:
                users[operand] |= computers
        for statement in kernel.statements():
            if isinstance(statement, ir.Assign) and statement.axes:
                self._keep(statement.variable, statement.axes, users[statement.variable])

    def _plan(self, dot: ir.Dot, users: set[ir.Statement], staged: dict[ir.Value, ir.Axes]) -> None:
        plan = self.dots[dot] = plan_dot(dot, self.target, self.tiling, self.bounds)
        (lhs, rhs, _), (rows, columns) = dot.operands, dot.axes
        if plan.lhs is None and not isinstance(lhs, ir.Dot):
            staged[lhs] = (rows, dot.axis)
        if plan.rhs is None:
            staged[rhs] = (dot.axis, columns)
        following = self._statements[self._positions[dot] + 1 :][:1]
        match following:
            case [ir.Assign(variable, value)] if value is dot and users == set(following):
                if variable.axes == dot.axes:
                    self.accumulators[dot] = variable

    def _find_costly(self) -> set[ir.Value]:
        costly: set[ir.Value] = set()
        for value in self._statements:
            is_slow = isinstance(value, ir.Apply) and value.name in _COSTLY
            if isinstance(value, ir.Apply) and value.axes:
                inherits = any(x in costly and x.axes == value.axes for x in value.operands)
                costly.update([value] if is_slow or inherits else [])
        return costly

    def _is_kept(self, value: ir.Value, users: set[ir.Statement], costly: set[ir.Value]) -> bool:
        if isinstance(value, ir.Reduce | ir.Dot):
            return True
        if isinstance(value, ir.Read | ir.Load):
            return any(self._is_overwritten(value, user) for user in users)
        sizes = [self.tiling.sizes.get(axis, math.inf) for axis in value.axes]
        if value not in costly or math.prod(sizes) > _LARGEST_KEPT:
            return False
        # A long chain of latencies in one loop leaves the processor nothing to overlap it with.
        if value in self._encoded:
            return True
        return len(users) > 1 or any(
            len(_loop_axes(user)) > len(value.axes)
            or self._enclosing.get(user) is not self._enclosing.get(value)
            for user in users
        )

    def _is_overwritten(self, value: ir.Read | ir.Load, user: ir.Statement) -> bool:
        """Whether what `value` reads may have changed by the time that `user` computes it."""
        source = value.variable if isinstance(value, ir.Read) else value.view.buffer
        start, end = self._positions[value], self._positions[user]
        if isinstance(value, ir.Load) and isinstance(user, ir.Store):
            # A store may overwrite the element that it has just read, but no other.
            end += any(
                write.view.buffer is source
                and (write.view, write.index) != (value.view, value.operands)
                for write in user.writes
            )
        loop = self._enclosing.get(user)
        while loop is not None and self._positions[loop] > start:
            end = self._positions[loop] + sum(1 for _ in ir.walk([loop]))
            loop = self._enclosing.get(loop)
        writes = self._writes[source]
        return bisect_left(writes, start) != bisect_left(writes, end)

    def _keep(self, holder: Holder, axes: ir.Axes, users: set[ir.Statement]) -> None:
        if any(axis not in self.tiling.sizes for axis in axes):
            raise CompileError(
                "A tile along a `tile.axis` of unbounded length would have to be kept. "
                "Take that axis in a `tile.loop`."
            )
        # Threads cooperate on a tile if the index of one of them is absent from its address.
        is_private = self.owns(axes) and all(self.owns(getattr(u, "axes", ())) for u in users)
        self.homes[holder] = Home(
            axes, Space.REGISTER if is_private else self.target.space(Level.GROUP)
        )


def _without_abs(value: ir.Value) -> ir.Value:
    return value.operands[0] if isinstance(value, ir.Apply) and value.name == "abs" else value


def _loop_axes(statement: ir.Statement) -> ir.Axes:
    return ir.merge_axes([getattr(statement, "axes", ()), *(x.axes for x in statement.operands)])
