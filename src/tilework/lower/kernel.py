"""Lowers a scheduled kernel, statement by statement."""

import math

from tilework.lower import expressions as ex
from tilework.lower.dot import lower_dot
from tilework.lower.expressions import Expr, Variable
from tilework.lower.frame import Frame, Point, Span, reduce_lanes
from tilework.lower.loops import Function, Memory
from tilework.lower.nest import Nest, contiguous_axis, fill, filling
from tilework.lower.placement import Holder, Placement
from tilework.tile import TileTargetRegistry, Tiling, ir


def lower(
    kernel: ir.Kernel, tiling: Tiling, registry: TileTargetRegistry | None = None
) -> Function:
    """The function takes the kernel's parameters, and then its symbols."""
    frame = Frame(Placement(kernel, tiling, registry or TileTargetRegistry.instance()))
    parameters: dict[ir.Parameter, Memory | Variable] = {}
    for parameter in kernel.parameters:
        if parameter.dtype is None:
            parameters[parameter] = frame.buffers[parameter] = Memory(parameter.name)
        else:
            parameters[parameter] = Variable(parameter.dtype, 1, (), parameter.name)
    sizes = {name: Variable(ir.INDEX, 1, (), name) for name in kernel.symbols()}
    frame.sizes.update(sizes)
    for statement in kernel.statements():
        if isinstance(statement, ir.Size):
            frame.ready[statement] = sizes[statement.symbol]
        elif isinstance(statement, ir.Argument):
            argument = parameters[statement.parameter]
            assert isinstance(argument, Variable)
            frame.ready[statement] = argument

    _lower_body(frame, kernel.prologue)
    task = Variable(ir.INDEX, 1, (), "task")
    tasks = _enter_grid(frame, kernel.grid, task)
    _lower_body(frame, kernel.body)
    return Function(
        kernel.name,
        (*parameters.values(), *sizes.values()),
        frame.flag,
        tiling.grid,
        task,
        tasks,
        frame.code.allocations,
        frame.code.body,
        frame.placement.target.natives,
    )


def _scalar(frame: Frame, value: ir.Value) -> Expr:
    return frame.element(value, Point())


def _enter_grid(frame: Frame, grid: ir.Axes, task: Expr) -> Expr:
    """Give each axis the tile that `task` stands for, the last one fastest. Counts the tasks."""
    counts = []
    for axis in reversed(grid):
        size = frame.placement.tiling.sizes[axis]
        count = (ex.maximum(_scalar(frame, axis.stop), 0) + (size - 1)) // size
        _enter_tile(frame, axis, (task if axis is grid[0] else task % count) * size)
        task = task // count
        counts.append(count)
    return math.prod(counts, start=ex.lift(1))


def _enter_tile(frame: Frame, axis: ir.Axis, start: Expr) -> None:
    size = frame.placement.tiling.sizes[axis]
    first, stop = _scalar(frame, axis.start), _scalar(frame, axis.stop)
    length = stop - first
    if ex.known(length) == size:
        start = first
    is_even = length.multiple % size == 0
    frame.spans[axis] = Span(start, ex.lift(size) if is_even else ex.minimum(stop - start, size))


def _lower_body(frame: Frame, body: list[ir.Statement]) -> None:
    code, placement = frame.code, frame.placement
    for statement in body:
        match statement:
            case ir.Loop(axis, inner):
                start, stop = _scalar(frame, axis.start), _scalar(frame, axis.stop)
                with code.loop(start, stop, placement.tiling.sizes[axis]) as position:
                    _enter_tile(frame, axis, position)
                    _lower_body(frame, inner)
            case ir.When(condition, inner):
                with code.when(_scalar(frame, condition)):
                    _lower_body(frame, inner)
            case ir.Store():
                _lower_store(frame, statement)
            case ir.Assign():
                _lower_assign(frame, statement)
            case ir.Index(axis=axis) if axis.whole:
                frame.spans[axis] = Span(ex.lift(0), ex.maximum(_scalar(frame, axis.stop), 0))
            case ir.Reduce():
                _lower_reduce(frame, statement)
            case ir.Dot():
                _lower_dot(frame, statement)
            case _ if not statement.axes:
                frame.ready[statement] = _scalar(frame, statement)
            case _ if statement in placement.homes:
                fill(frame, statement, statement)
                frame.ready[statement] = statement


def _lower_store(frame: Frame, store: ir.Store) -> None:
    written = [contiguous_axis(write.view, write.index) for write in store.writes] * 2
    for point in Nest(frame, store.operands, store.axes, written).spread(store.axes):
        for write in store.writes:
            frame.write(write, point)


def _lower_assign(frame: Frame, assign: ir.Assign) -> None:
    variable, value = assign.variable, assign.value
    if not variable.axes:
        if variable in frame.registers:
            frame.code.set(frame.registers[variable], _scalar(frame, value))
        else:
            frame.registers[variable] = frame.code.register(_scalar(frame, value))
    elif frame.ready.get(value) is not variable:
        fill(frame, variable, value)


def _lower_reduce(frame: Frame, reduce: ir.Reduce) -> None:
    code, (x,) = frame.code, reduce.operands
    nest = Nest(frame, [x], ir.merge_axes([x.axes, (reduce.axis,)]))
    identity = ex.constant(ir.identity(reduce.name, reduce.dtype), reduce.dtype)
    is_across_lanes = nest.vector_axis is reduce.axis

    def total_at(outer: Point) -> Expr:
        total = code.register(identity, nest.lanes)
        for point in nest.visit((reduce.axis,), outer):
            term = point.values[x]
            if is_across_lanes and point.mask is not None:
                term = ex.where(point.mask, term, identity)
            code.set(total, ex.apply(reduce.name, code.get(total), term))
        return reduce_lanes(reduce.name, code.get(total), nest.lanes if is_across_lanes else 1)

    if not reduce.axes:
        frame.ready[reduce] = total_at(Point())
        return
    with filling(frame, reduce):
        for point in nest.spread(reduce.axes):
            frame.keep(reduce, point, total_at(point))
    frame.ready[reduce] = reduce


def _lower_dot(frame: Frame, dot: ir.Dot) -> None:
    result: Holder = frame.placement.accumulators.get(dot, dot)
    start = dot.operands[2]
    from_zero = isinstance(start, ir.Constant) and start.value == 0
    is_in_place = (
        isinstance(start, ir.Read) and start.variable is result and start not in frame.ready
    )
    if not from_zero and not is_in_place:
        fill(frame, result, start)
    lower_dot(frame, dot, result, from_zero)
    frame.ready[dot] = result
