"""The tile language's loops, variables and functions. Memory is in `refs`."""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from tilework.dtypes import DType, ElementType, promote
from tilework.errors import TraceError
from tilework.ir import plain_dtype
from tilework.tile import ir
from tilework.tile.tracer import Operand, Tile, apply, astype, common_type, current, emit


def _index(axis: ir.Axis) -> Tile:
    axes = () if axis.size == 1 else (axis,)
    return Tile(current().record(ir.Index(ir.INDEX, axes, (axis.start, axis.stop), axis)))


def _axis(start: Operand, stop: Operand, size: int | None, whole: bool = False) -> ir.Axis:
    bounds = astype(start, ir.INDEX).node, astype(stop, ir.INDEX).node
    return ir.Axis(*bounds, size, whole)


def axis_of(index: Tile) -> ir.Axis:
    if not isinstance(index.node, ir.Index) or not index.node.axes:
        raise TraceError(
            "Name an axis by the index that `tile.grid`, `tile.loop` or `tile.axis` gave for it."
        )
    return index.node.axis


def grid(*extents: Operand, scalars: int | range = 0) -> Iterator[tuple[Tile, ...]]:
    """Visit all tiles of an index space in parallel. The (first) `scalars` indices are no tiles."""
    scalars = range(scalars) if isinstance(scalars, int) else scalars
    trace = current()
    if trace.grid is not None:
        raise TraceError("A kernel has one grid. Use `tile.loop` for the loops inside it.")
    trace.grid = tuple(_axis(0, n, 1 if i in scalars else None) for i, n in enumerate(extents))
    with trace.scope(trace.body):
        yield tuple(_index(axis) for axis in trace.grid)


def loop(
    stop: Operand, *, start: Operand = 0, size: int | None = None, leads: bool = False
) -> Iterator[Tile]:
    """Visit a range in order, a tile at a time. With `size=1` the index is a scalar.

    Axes stand in the order of their making, and a dot's rows are the earlier of its two. One that
    `leads` stands before all others.
    """
    if size is not None and size < 1:
        raise TraceError(f"A loop cannot take tiles of size {size}. Give 1 or more.")
    trace = current()
    statement = trace.record(ir.Loop(_axis(start, stop, size), []))
    if leads:
        statement.axis.order = -statement.axis.order
    with trace.scope(statement.body):
        yield _index(statement.axis)


def axis(extent: Operand) -> Tile:
    """The indices below `extent`, as one tile."""
    return _index(_axis(0, extent, None, whole=True))


def _condition(x: Tile | bool) -> Tile:
    return x if isinstance(x, Tile) else astype(x, DType.BOOL)


@contextmanager
def when(condition: Tile | bool) -> Iterator[None]:
    """Run the statements inside only if a scalar holds."""
    trace = current()
    with trace.scope(trace.record(ir.When(_condition(condition).node, [])).body):
        yield


@contextmanager
def together(where: Tile | None = None) -> Iterator[None]:
    """Do the stores inside as one, after its loads, and only for the elements that `where` picks.

    An element may overwrite what it has read itself, but not what another one reads.
    """
    trace, inside = current(), list[ir.Statement]()
    with trace.scope(inside):
        yield
    writes: list[ir.Write] = []
    for statement in inside:
        if isinstance(statement, ir.Value):
            trace.record(statement)
        elif isinstance(statement, ir.Store) and statement.condition is None:
            writes += statement.writes
        else:
            raise TraceError("`tile.together` holds only values and stores. Move the rest out.")
    trace.record(ir.Store(tuple(writes), None if where is None else where.node))


class Var:
    """A tile that can change. A loop's body is traced once, so rebinding cannot carry a value."""

    def __init__(self, indices: tuple[Tile, ...], initial: Operand) -> None:
        axes = ir.merge_axes(index.node.axes for index in indices)
        self._variable = ir.Variable(common_type([initial]), axes)
        self.value = initial

    @property
    def value(self) -> Tile:
        """What it holds at this point of the kernel."""
        variable = self._variable
        return Tile(current().record(ir.Read(variable.dtype, variable.axes, (), variable)))

    @value.setter
    def value(self, value: Operand) -> None:
        current().record(ir.Assign(self._variable, astype(value, self._variable.dtype).node))

    def __iadd__(self, term: Operand) -> Self:
        match term:
            case Tile(node=ir.Dot(operands=(lhs, rhs, ir.Constant(value=0))) as product) if (
                product.dtype is self._variable.dtype and product.axes == self._variable.axes
            ):
                # One running sum, so that the result does not depend on the size of a tile.
                start = self.value.node
                self.value = Tile(current().record(replace(product, operands=(lhs, rhs, start))))
            case _:
                self.value = self.value + term
        return self


def var(indices: tuple[Tile, ...], initial: Operand) -> Var:
    """A variable with the axes of `indices` and the type of `initial`."""
    return Var(indices, initial)


def accumulator(lhs: ElementType, rhs: ElementType) -> DType:
    """The type of a dot's result."""
    dtype = promote(plain_dtype(lhs), plain_dtype(rhs)).compute
    return dtype if dtype.bits >= 32 else DType.INT32


def dot(lhs: Tile, rhs: Tile, over: Tile, start: Operand = 0) -> Tile:
    """`start` plus the sum of `lhs * rhs` along `over`. Each factor has one other axis."""
    shared, dtype = axis_of(over), accumulator(lhs.dtype, rhs.dtype)
    axes = tuple(a for a in ir.merge_axes([lhs.node.axes, rhs.node.axes]) if a is not shared)
    if axes and axes[-1] in lhs.node.axes:
        lhs, rhs = rhs, lhs
    # The cast gives this dot a factor of its own, which lowering may lay out as it likes.
    columns = emit(ir.Apply, dtype, [rhs], "cast")
    operands = lhs.node, columns.node, astype(start, dtype).node
    return Tile(current().record(ir.Dot(dtype, axes, operands, shared)))


def widen(x: Tile) -> Tile:
    """`x` in the type that arithmetic on it is done in."""
    return astype(x, x.dtype.compute)


def reduce(name: str, x: Tile, over: Tile) -> Tile:
    """Combine the elements along `over` with `add`, `multiply`, `minimum` or `maximum`."""
    reduced, wide = axis_of(over), widen(x).node
    axes = tuple(axis for axis in wide.axes if axis is not reduced)
    return Tile(current().record(ir.Reduce(wide.dtype, axes, (wide,), name, reduced)))


def scan(name: str, x: Tile, over: Tile) -> Tile:
    """Each element combined, as by `reduce`, with those before it in the tile along `over`."""
    wide, along = widen(x).node, axis_of(over)
    axes = ir.merge_axes([wide.axes, (along,)])
    return Tile(current().record(ir.Scan(wide.dtype, axes, (wide,), name, along)))


def first(x: Tile, over: Tile) -> Tile:
    """The element at the start of the tile along `over`."""
    return _edge(x, over, is_last=False)


def last(x: Tile, over: Tile) -> Tile:
    """The element at the end of the tile along `over`."""
    return _edge(x, over, is_last=True)


def _edge(x: Tile, over: Tile, is_last: bool) -> Tile:
    along = axis_of(over)
    if along.whole:
        raise TraceError("A `tile.axis` may be empty, so it has no ends. Use a `tile.loop`.")
    axes = tuple(axis for axis in x.node.axes if axis is not along)
    return Tile(current().record(ir.Edge(x.dtype, axes, (x.node,), along, is_last)))


def sum(x: Tile, over: Tile) -> Tile:
    """The sum along `over`."""
    return reduce("add", x, over)


def max(x: Tile, over: Tile) -> Tile:
    """The largest element along `over`."""
    return reduce("maximum", x, over)


def min(x: Tile, over: Tile) -> Tile:
    """The smallest element along `over`."""
    return reduce("minimum", x, over)


def where(condition: Tile | bool, a: Operand, b: Operand) -> Tile:
    """`a` where the condition holds, and `b` elsewhere."""
    dtype = common_type([a, b])
    operands = _condition(condition), astype(a, dtype), astype(b, dtype)
    return emit(ir.Apply, dtype, operands, "where")


def bitcast(x: Tile, dtype: DType) -> Tile:
    """The same bits, as another type of equal width."""
    return emit(ir.Apply, dtype, [x], "bitcast")


def lookup(table: tuple[float, ...], codes: Tile) -> Tile:
    """`table[codes]`, in FP32. A code outside the table gives its first entry."""
    return emit(ir.Lookup, DType.FP32, [astype(codes, DType.INT32)], table)


def minimum(a: Operand, b: Operand) -> Tile:
    """The lesser of the two, element by element."""
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Tile:
    """The greater of the two, element by element."""
    return apply("maximum", a, b)


def clamp(index: Operand, size: Operand) -> Tile:
    """The nearest index below `size`. It needs no check, unless `size` may be zero."""
    return minimum(maximum(astype(index, ir.INDEX), 0), size - 1)


def abs(x: Tile) -> Tile:
    """The magnitude of each element."""
    return builtins.abs(x)


def round(x: Tile) -> Tile:
    """To nearest, ties to even."""
    return apply("round", x)


def sqrt(x: Tile) -> Tile:
    """The square root, element by element."""
    return apply("sqrt", x)


def exp(x: Tile) -> Tile:
    """`e ** x`, element by element."""
    return apply("exp", x)


def log(x: Tile) -> Tile:
    """The natural logarithm, element by element."""
    return apply("log", x)
