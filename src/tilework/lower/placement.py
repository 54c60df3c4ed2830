"""Which tiles are kept in memory. Every other value is computed in the loops that use it."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from typing import TypeAlias

from tilework.dtypes import DType
from tilework.errors import CompileError
from tilework.tile import ir

Holder: TypeAlias = ir.Value | ir.Variable

_COSTLY = ir.POLYNOMIALS | {"divide", "sqrt"}


def kept_dtype(dtype: DType) -> DType:
    """In a kept tile, a 4-bit element has a byte to itself."""
    return DType.UINT8 if dtype.is_packed else dtype


class Placement:
    """`stages` tells which of a dot's two factors its driver needs kept.

    Reductions of the kinds in `always` are kept, and so is a costly tile that would otherwise be
    computed again, if it has at most `largest` elements. So are the `chosen` ones.
    """

    def __init__(
        self,
        kernel: ir.Kernel,
        sizes: Mapping[ir.Axis, int],
        stages: Callable[[ir.Dot], tuple[bool, bool]],
        always: tuple[type[ir.Value], ...],
        largest: int,
        chosen: Container[Holder] = (),
    ) -> None:
        # Each kept tile, and the statements whose loops read it.
        self.kept: dict[Holder, set[ir.Statement]] = {}
        # The kept factors, and the dot that each is for.
        self.staged: dict[ir.Value, ir.Dot] = {}
        # The variable that a dot can accumulate in, since that is where its result goes.
        self.accumulators: dict[ir.Dot, ir.Variable] = {}

        self._sizes, self._stages, self._always, self._largest = sizes, stages, always, largest
        self._chosen = chosen
        self._statements = list(kernel.statements())
        self._positions = {statement: i for i, statement in enumerate(self._statements)}
        self._enclosing = {
            inner: loop
            for loop in self._statements
            if isinstance(loop, ir.Loop)
            for inner in ir.walk(loop.body)
        }
        self._writes = self._find_writes()
        self._costly = self._find_costly()
        self._encoded = {
            _without_abs(s.operands[0])
            for s in self._statements
            if isinstance(s, ir.BlockReduce) and s.name == "maximum"
        }
        self._place()
        if any(axis not in sizes for holder in self.kept for axis in holder.axes):
            raise CompileError(
                "A tile along a `tile.axis` of unbounded length would have to be kept. "
                "Take that axis in a `tile.loop`."
            )

    def _find_writes(self) -> dict[object, list[int]]:
        writes = defaultdict[object, list[int]](list)
        for position, statement in enumerate(self._statements):
            if isinstance(statement, ir.Assign):
                writes[statement.variable].append(position)
            elif isinstance(statement, ir.Store):
                for write in statement.writes:
                    writes[write.view.buffer].append(position)
        return writes

    def _find_costly(self) -> set[ir.Value]:
        costly: set[ir.Value] = set()
        for value in self._statements:
            if isinstance(value, ir.Apply) and (
                value.name in _COSTLY
                or any(x in costly and x.axes == value.axes for x in value.operands)
            ):
                costly.add(value)
        return costly

    def _place(self) -> None:
        """Walk backwards, so that a value is met after every statement that would compute it."""
        users = defaultdict[Holder, set[ir.Statement]](set)
        for statement in reversed(self._statements):
            computers: set[ir.Statement] = {statement}
            if isinstance(statement, ir.Value) and statement.axes:
                if self._is_kept(statement, users[statement]):
                    self.kept[statement] = users[statement]
                else:
                    computers = users[statement]
            if isinstance(statement, ir.Dot):
                self._place_dot(statement, users[statement])
            elif isinstance(statement, ir.Read):
                users[statement.variable] |= computers
            elif isinstance(statement, ir.Assign) and statement.axes:
                self.kept[statement.variable] = users[statement.variable]
            for operand in statement.operands:
                users[operand] |= computers

    def _place_dot(self, dot: ir.Dot, users: set[ir.Statement]) -> None:
        for factor, is_staged in zip(dot.operands, self._stages(dot), strict=False):
            if is_staged and not isinstance(factor, ir.Dot):
                self.staged[factor] = dot
        following = self._statements[self._positions[dot] + 1 :][:1]
        match following:
            case [ir.Assign(variable, value)] if value is dot and users == set(following):
                if variable.axes == dot.axes:
                    self.accumulators[dot] = variable

    def _is_kept(self, value: ir.Value, users: set[ir.Statement]) -> bool:
        if value in self.staged or value in self._chosen:
            return True
        if isinstance(value, (ir.Scan, ir.Edge, *self._always)):
            return True
        if isinstance(value, ir.Read | ir.Load):
            return any(self._is_overwritten(value, user) for user in users)
        sizes = [self._sizes.get(axis, math.inf) for axis in value.axes]
        if math.prod(sizes) > self._largest:
            return False
        # A long chain of latencies in one loop leaves the processor nothing to overlap it with.
        if value in self._encoded and (value in self._costly or self._is_epilogue(value)):
            return True
        if value not in self._costly:
            return False
        return len(users) > 1 or any(
            any(self._sizes.get(axis) != 1 for axis in set(_loop_axes(user)) - set(value.axes))
            or self._enclosing.get(user) is not self._enclosing.get(value)
            for user in users
        )

    def _is_epilogue(self, value: ir.Value) -> bool:
        has_dots = any(isinstance(x, ir.Dot) for x in self._statements)
        return has_dots and isinstance(value, ir.Apply) and value.name != "cast"

    def _is_overwritten(self, value: ir.Read | ir.Load, user: ir.Statement) -> bool:
        """Whether what `value` reads may have changed by the time that `user` computes it."""
        source = value.variable if isinstance(value, ir.Read) else value.view.buffer
        start, end = self._positions[value], self._positions[user]
        if isinstance(value, ir.Load) and isinstance(user, ir.Store):
            # A store may overwrite the element that it has just read, but no other.
            places = [(w.view, w.index) for w in user.writes if w.view.buffer is source]
            end += bool(places) and (value.view, value.operands) not in places
        loop = self._enclosing.get(user)
        while loop is not None and self._positions[loop] > start:
            end = self._positions[loop] + sum(1 for _ in ir.walk([loop]))
            loop = self._enclosing.get(loop)
        writes = self._writes[source]
        return bisect_left(writes, start) != bisect_left(writes, end)


def _without_abs(value: ir.Value) -> ir.Value:
    return value.operands[0] if isinstance(value, ir.Apply) and value.name == "abs" else value


def _loop_axes(statement: ir.Statement) -> ir.Axes:
    return ir.merge_axes([getattr(statement, "axes", ()), *(x.axes for x in statement.operands)])
