"""Lowers a scheduled kernel, statement by statement."""

import math

from tilework.errors import CompileError
from tilework.ir import Dim, ceil_div
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr, Variable
from tilework.lower.frame import Frame, Point, Span
from tilework.lower.group import GroupFrame
from tilework.lower.loops import Function, Memory
from tilework.lower.memory import is_uncached
from tilework.lower.placement import Holder
from tilework.lower.threads import Threads
from tilework.lower.vector import VectorFrame
from tilework.tile import ImplementationType, TileTargetRegistry, Tiling, ir


def lower(
    kernel: ir.Kernel, tiling: Tiling, registry: TileTargetRegistry | None = None
) -> Function:
    """The function takes the kernel's parameters, and then its symbols."""
    registry = registry or TileTargetRegistry.instance()
    target, threads = registry.get(tiling.grid.value), Threads.of(tiling, registry)
    if target is None:
        raise CompileError(f"No tile target owns {tiling.grid.value!r}. Register one.")
    frame: Frame
    if registry.implementation_type(tiling.grid.value) is ImplementationType.VECTOR:
        frame = VectorFrame(kernel, tiling, target)
    else:
        frame = GroupFrame(kernel, tiling, target, threads)
    parameters: dict[ir.Parameter, Memory | Variable] = {}
    for parameter in kernel.parameters:
        if parameter.dtype is None:
            memory = Memory(parameter.name, is_streamed=_is_streamed(kernel, parameter))
            parameters[parameter] = frame.buffers[parameter] = memory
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
        _most_tasks(frame, kernel.grid),
        tiling.guard,
        threads.count,
        frame.code.allocations,
        frame.code.body,
        frame.target.natives,
    )


def _is_streamed(kernel: ir.Kernel, buffer: ir.Parameter) -> bool:
    statements = list(kernel.statements()) if buffer.writable else []
    if any(isinstance(x, ir.Load) and x.view.buffer is buffer for x in statements):
        return False
    views = [write.view for x in statements if isinstance(x, ir.Store) for write in x.writes]
    return len(views) == 1 and is_uncached(views[0])


def _enter_grid(frame: Frame, grid: ir.Axes, task: Expr) -> Expr:
    """Give each axis the tile that `task` stands for, the last one fastest. Counts the tasks."""
    counts = []
    for axis in reversed(grid):
        size = frame.tiling.sizes[axis]
        count = (ex.maximum(frame.scalar(axis.stop), 0) + (size - 1)) // size
        frame.enter_tile(axis, (task if axis is grid[0] else task % count) * size)
        task = task // count
        counts.append(count)
    return math.prod(counts, start=ex.lift(1))


def _most_tasks(frame: Frame, grid: ir.Axes) -> Dim | None:
    tasks: Dim = 1
    for axis in grid:
        length = frame.bounds.of(axis.stop).high
        if length is None:
            return None
        tasks *= ceil_div(length, frame.tiling.sizes[axis])
    return tasks


def _lower_body(frame: Frame, body: list[ir.Statement]) -> None:
    code, placement = frame.code, frame.placement
    for statement in body:
        match statement:
            case ir.Loop(_, inner):
                with frame.loop(statement):
                    _lower_body(frame, inner)
            case ir.When(condition, inner):
                with code.when(frame.scalar(condition)):
                    _lower_body(frame, inner)
            case ir.Store():
                frame.store(statement)
            case ir.Assign():
                _lower_assign(frame, statement)
            case ir.Index(axis=axis) if axis.whole:
                frame.spans[axis] = Span(ex.lift(0), ex.maximum(frame.scalar(axis.stop), 0))
            case ir.Reduce():
                frame.ready[statement] = frame.reduce(statement)
            case ir.Edge():
                _lower_edge(frame, statement)
            case ir.Scan():
                frame.scan(statement)
                frame.ready[statement] = statement
            case ir.Dot():
                _lower_dot(frame, statement)
            case _ if not statement.axes:
                frame.ready[statement] = frame.scalar(statement)
            case _ if statement in placement.kept:
                frame.fill(statement, statement)
                frame.ready[statement] = statement


def _lower_assign(frame: Frame, assign: ir.Assign) -> None:
    variable, value = assign.variable, assign.value
    if not variable.axes:
        if variable in frame.registers:
            frame.code.set(frame.registers[variable], frame.scalar(value))
        else:
            frame.registers[variable] = frame.code.register(frame.scalar(value))
    elif frame.ready.get(value) is not variable:
        frame.fill(variable, value)


def _lower_edge(frame: Frame, edge: ir.Edge) -> None:
    fixed = {edge.axis: frame.spans[edge.axis].length - 1 if edge.is_last else ex.lift(0)}
    if edge.axes:
        frame.fill(edge, edge.operands[0], fixed)
    frame.ready[edge] = edge if edge.axes else frame.element(edge.operands[0], Point(fixed))


def _lower_dot(frame: Frame, dot: ir.Dot) -> None:
    result: Holder = frame.placement.accumulators.get(dot, dot)
    start = dot.operands[2]
    from_zero = isinstance(start, ir.Constant) and start.value == 0
    is_in_place = (
        isinstance(start, ir.Read) and start.variable is result and start not in frame.ready
    )
    if not from_zero and not is_in_place:
        frame.fill(result, start)
    frame.dot(dot, result, from_zero)
    frame.ready[dot] = result
