"""Records a kernel's source, as it runs, into tile IR."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilework.dtypes import DType, cast, promote
from tilework.errors import TraceError
from tilework.ir import Dim, Expr, evaluate, symbols
from tilework.tile import ir
from tilework.tile.operators import Operators

S = TypeVar("S", bound=ir.Statement)
Operand: TypeAlias = "Tile | Dim | float"


class Trace:
    """The kernel being recorded."""

    def __init__(self) -> None:
        self.prologue: list[ir.Statement] = []
        self.grid: ir.Axes | None = None
        self.body: list[ir.Statement] = []
        self.scopes = [self.prologue]
        self._sizes: dict[str, Tile] = {}

    def record(self, statement: S) -> S:
        self.scopes[-1].append(statement)
        return statement

    @contextmanager
    def scope(self, body: list[ir.Statement]) -> Iterator[None]:
        self.scopes.append(body)
        # No `finally`: a loop left by `break` must stay open, to be reported when tracing ends.
        yield
        self.scopes.pop()

    def require(self, *sizes: Dim) -> None:
        """Give the kernel the symbols in these sizes."""
        for symbol in sorted({symbol for size in sizes for symbol in symbols(size)}):
            self.size(symbol)

    def size(self, symbol: str) -> "Tile":
        if symbol not in self._sizes:
            self._sizes[symbol] = Tile(ir.Size(ir.INDEX, (), (), symbol))
            self.prologue.insert(len(self._sizes) - 1, self._sizes[symbol].node)
        return self._sizes[symbol]


_TRACE: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    try:
        return _TRACE.get()
    except LookupError:
        raise TraceError("The tile language works only inside a `tile.kernel`.") from None


@contextmanager
def tracing() -> Iterator[Trace]:
    token = _TRACE.set(Trace())
    try:
        yield _TRACE.get()
    finally:
        _TRACE.reset(token)


class Tile(Operators):
    """A value of a kernel. Python numbers take the type of the tile that they meet."""

    def __init__(self, node: ir.Value) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self.node.dtype

    def apply(self, name: str, *operands: Operand) -> "Tile":
        """The elementwise operation `name` of the operands."""
        return apply(name, *operands)

    def __eq__(self, other: Any) -> "Tile":  # type: ignore[override]
        return apply("equal", self, other)

    def __ne__(self, other: Any) -> "Tile":  # type: ignore[override]
        return apply("not_equal", self, other)


def emit(kind: type[ir.Value], dtype: DType, operands: Iterable[Tile], *fields: Any) -> Tile:
    """Record a value that has all the axes of its operands."""
    nodes = tuple(operand.node for operand in operands)
    axes = ir.merge_axes(node.axes for node in nodes)
    return Tile(current().record(kind(dtype, axes, nodes, *fields)))


def astype(x: Operand, dtype: DType) -> Tile:
    """`x` as a tile of `dtype`, rounded as the numerical rules say."""
    if isinstance(x, Expr):
        sized: Any = evaluate(x, {name: current().size(name) for name in sorted(symbols(x))})
        return astype(sized, dtype)
    if isinstance(x, Tile):
        return x if x.dtype is dtype else emit(ir.Apply, dtype, [x], "cast")
    if dtype.compute is not dtype or (isinstance(x, float) and not dtype.is_float):
        # It is rounded here, so that no device needs FP64 for it.
        x = cast(cast(np.array(x), dtype), dtype.compute).item()
        return astype(emit(ir.Constant, dtype.compute, [], x), dtype)
    return emit(ir.Constant, dtype, [], float(x) if dtype.is_float else _wrap(int(x), dtype))


def _wrap(number: int, dtype: DType) -> int:
    if dtype is DType.BOOL:
        return bool(number)
    return (number - int(dtype.min)) % (1 << dtype.bits) + int(dtype.min)


def common_type(operands: Iterable[Operand]) -> DType:
    operands = list(operands)
    dtypes = [x.dtype for x in operands if isinstance(x, Tile)]
    has_float = any(isinstance(x, float) for x in operands)
    floats = [dtype for dtype in dtypes if dtype.is_float]
    if has_float and not floats:
        return DType.FP32
    if all(isinstance(x, bool) for x in operands):
        return DType.BOOL
    result, *others = floats or dtypes or [ir.INDEX]
    for other in others:
        result = promote(result, other)
    return result


def apply(name: str, *operands: Operand) -> Tile:
    """An elementwise operation. A narrow type computes in its wide one, and rounds back."""
    dtype = common_type(operands)
    wide = [astype(astype(x, dtype), dtype.compute) for x in operands]
    if name in ir.COMPARISONS:
        return emit(ir.Apply, DType.BOOL, wide, name)
    return astype(emit(ir.Apply, dtype.compute, wide, name), dtype)
