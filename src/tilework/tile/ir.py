"""The tile IR: a kernel as loops over tiles.

A value is a tile with named axes. Values broadcast by axis, so there is nothing to reshape or
transpose, and an index is a value like any other. No node says how large a tile is, unless the
algorithm depends on it: that is the schedule's business.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from tilework.dtypes import BlockFormat, DType
from tilework.ir import Dim, Shape
from tilework.tile.layout import Layout, Packing

INDEX = DType.INT64

COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
INTEGER_OPERATIONS = frozenset({"shift_left", "shift_right"})
BIT_OPERATIONS = frozenset({"and", "or", "xor", "not"})
BINARY_FUNCTIONS = frozenset({"pow", "atan2", "hypot", "logaddexp"})
MATHS_FUNCTIONS = BINARY_FUNCTIONS.union(
    ("exp", "expm1", "log", "log1p", "log2", "log10", "erf", "gelu", "silu"),
    ("sin", "cos", "tan", "asin", "acos", "atan"),
    ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# Good to BF16's digits, in far fewer instructions.
ROUGH_FUNCTIONS = frozenset({"rough_exp", "rough_gelu"})
POLYNOMIALS = MATHS_FUNCTIONS | ROUGH_FUNCTIONS
FLOAT_OPERATIONS = POLYNOMIALS | {"divide", "sqrt", "round", "floor", "ceil", "trunc"}
ARITHMETIC = frozenset({"add", "subtract", "multiply", "floor_divide", "remainder", "pow"}).union(
    ("negative", "abs", "minimum", "maximum")
)
REDUCTIONS = frozenset({"add", "multiply", "minimum", "maximum"})


@dataclass(eq=False)
class Parameter:
    """A kernel's argument: a buffer, or a scalar if it has a `dtype`."""

    name: str
    dtype: DType | None = None
    writable: bool = False


@dataclass(frozen=True)
class View:
    """A buffer seen as a tensor of a plain type."""

    buffer: Parameter
    dtype: DType
    shape: Shape
    layout: Layout
    packing: Packing | None = None


@dataclass(eq=False)
class Axis:
    """The range from `start` to `stop`, taken a tile at a time, or all at once if it is `whole`."""

    start: "Value"
    stop: "Value"
    size: int | None = None
    whole: bool = False
    order: int = field(default_factory=count().__next__)


Axes: TypeAlias = tuple[Axis, ...]


def merge_axes(groups: Iterable[Axes]) -> Axes:
    """Axes stand in the order in which the kernel made them."""
    return tuple(sorted({axis for axes in groups for axis in axes}, key=lambda axis: axis.order))


@dataclass(eq=False)
class Variable:
    """A tile that loops can carry."""

    dtype: DType
    axes: Axes


@dataclass(eq=False)
class Value:
    dtype: DType
    axes: Axes
    operands: tuple["Value", ...]


@dataclass(eq=False)
class Constant(Value):
    value: bool | int | float


@dataclass(eq=False)
class Argument(Value):
    parameter: Parameter


@dataclass(eq=False)
class Size(Value):
    """What a symbol of the graph stands for in this run."""

    symbol: str


@dataclass(eq=False)
class Index(Value):
    """The positions in the current tile of `axis`: a scalar, if its tiles have size 1."""

    axis: Axis


@dataclass(eq=False)
class Apply(Value):
    """An elementwise operation, or `where`, `cast` or `bitcast`."""

    name: str


@dataclass(eq=False)
class Lookup(Value):
    table: tuple[float, ...]


@dataclass(eq=False)
class Load(Value):
    """Its operands are the index."""

    view: View


@dataclass(eq=False)
class Decoded(Value):
    """Its one operand, marked as an element of a quantized tensor so that `dot` can use codes."""

    format: BlockFormat
    fields: Mapping[str, View]
    index: tuple[Value, ...]


@dataclass(eq=False)
class Checked(Value):
    """Its first operand. The run raises if its second is no index below `size`."""

    size: Dim


@dataclass(eq=False)
class Read(Value):
    variable: Variable


@dataclass(eq=False)
class Reduce(Value):
    name: str
    axis: Axis


@dataclass(eq=False)
class Edge(Value):
    """The first or the last element of its operand's tile along `axis`."""

    axis: Axis
    is_last: bool


@dataclass(eq=False)
class Scan(Value):
    """Gives each element the reduction of its tile along `axis`, up to and including itself."""

    name: str
    axis: Axis


@dataclass(eq=False)
class BlockReduce(Value):
    """Gives each element the reduction of its aligned run of `group` elements along `axis`."""

    name: str
    axis: Axis
    group: int


@dataclass(eq=False)
class Dot(Value):
    """Operands are the factor with the rows, a cast of the one with the columns, and the start."""

    axis: Axis


@dataclass(eq=False)
class Write:
    view: View
    index: tuple[Value, ...]
    value: Value


@dataclass(eq=False)
class Store:
    """Writes that are done together, element by element, wherever `condition` holds."""

    writes: tuple[Write, ...]
    condition: Value | None = None

    @property
    def operands(self) -> tuple[Value, ...]:
        written = tuple(value for write in self.writes for value in (*write.index, write.value))
        return written if self.condition is None else (*written, self.condition)

    @property
    def axes(self) -> Axes:
        return merge_axes(value.axes for value in self.operands)


@dataclass(eq=False)
class Assign:
    variable: Variable
    value: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value,)

    @property
    def axes(self) -> Axes:
        return self.variable.axes


@dataclass(eq=False)
class Loop:
    axis: Axis
    body: list["Statement"]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.axis.start, self.axis.stop


@dataclass(eq=False)
class When:
    condition: Value
    body: list["Statement"]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.condition,)


Statement: TypeAlias = Value | Store | Assign | Loop | When


@dataclass(eq=False)
class Kernel:
    """`body` runs once for each tile of the `grid`, in any order and possibly at once."""

    name: str
    parameters: tuple[Parameter, ...]
    # Scalars that the grid's bounds are computed from.
    prologue: list[Statement]
    grid: Axes
    body: list[Statement]

    def statements(self) -> Iterator[Statement]:
        """Every statement, nested ones too."""
        return walk([*self.prologue, *self.body])

    def axes(self) -> Axes:
        """The grid's axes, and those of every index."""
        return merge_axes([self.grid, *((s.axis,) for s in self.statements() if type(s) is Index)])

    def block_groups(self) -> set[int]:
        """The sizes of the blocks that it encodes."""
        return {s.group for s in self.statements() if isinstance(s, BlockReduce)}

    def symbols(self) -> tuple[str, ...]:
        """The symbols whose values the kernel takes after its parameters."""
        return tuple(s.symbol for s in self.prologue if isinstance(s, Size))


def walk(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, in the order of the source."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop | When):
            yield from walk(statement.body)


def identity(reduction: str, dtype: DType, keeps_signs: bool = False) -> int | float:
    """The value that a reduction starts from. Only a negative zero keeps every zero's sign."""
    if keeps_signs and reduction == "add" and dtype.is_float:
        return -0.0
    lowest, highest = (-float("inf"), float("inf")) if dtype.is_float else (dtype.min, dtype.max)
    return {"add": 0, "multiply": 1, "minimum": highest, "maximum": lowest}[reduction]
