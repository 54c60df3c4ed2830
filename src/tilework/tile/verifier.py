"""Checks that tile IR means something, so that later stages need not."""

from tilework.dtypes import DType
from tilework.errors import TraceError
from tilework.tile import ir

Visible = set[ir.Value | ir.Axis | ir.Variable]

_UNARY = ir.FLOAT_OPERATIONS - ir.BINARY_FUNCTIONS - {"divide"} | {"negative", "abs", "not"}


def verify(kernel: ir.Kernel) -> None:
    """Raise `TraceError` for the first fault."""
    visible: Visible = set()
    try:
        for statement in kernel.prologue:
            _require(
                isinstance(statement, ir.Constant | ir.Size | ir.Argument | ir.Apply),
                "only arithmetic on sizes may stand outside the grid",
            )
        _verify_body(kernel.prologue, visible)
        _verify_body(kernel.body, visible)
    except TraceError as error:
        raise TraceError(f"In the kernel {kernel.name}, {error}.") from None


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise TraceError(fault)


def _verify_body(body: list[ir.Statement], visible: Visible) -> None:
    for statement in body:
        _require(
            visible.issuperset(statement.operands),
            "a value escapes the loop or `when` that made it; carry it out in a `tile.var`",
        )
        match statement:
            case ir.Loop() | ir.When():
                _require(
                    not any(operand.axes for operand in statement.operands),
                    "a loop's bounds and a condition must be scalars",
                )
                if isinstance(statement, ir.When):
                    _require(statement.condition.dtype is DType.BOOL, "a condition must be BOOL")
                _verify_body(statement.body, set(visible))
            case ir.Assign(variable, value):
                _require(
                    set(value.axes) <= set(variable.axes),
                    "a value has an axis that its variable lacks; reduce it first",
                )
                visible.add(variable)
            case ir.Store(writes, condition):
                _require(not condition or condition.dtype is DType.BOOL, "a condition must be BOOL")
                _require(
                    not condition or not any(write.view.dtype.is_packed for write in writes),
                    "4-bit elements share bytes, so they cannot be stored under a condition",
                )
                for write in writes:
                    _verify_write(write)
            case _:
                _verify_value(statement, visible)
                visible.add(statement)
                if isinstance(statement, ir.Index):
                    visible.add(statement.axis)
        axes = getattr(statement, "axes", ())
        _require(visible.issuperset(axes), "a tile is used outside the loop over its axis")


def _verify_write(write: ir.Write) -> None:
    _require(write.view.buffer.writable, f"the input {write.view.buffer.name} is written to")
    lacking = set(write.value.axes) - {axis for index in write.index for axis in index.axes}
    _require(
        all(isinstance(axis.stop, ir.Constant) and axis.stop.value <= 1 for axis in lacking),
        "a stored value has an axis that its index lacks; reduce it first",
    )


def _verify_value(value: ir.Value, visible: Visible) -> None:
    match value:
        case ir.Index(operands=bounds):
            _require(not any(bound.axes for bound in bounds), "an axis' bounds must be scalars")
        case ir.Read(variable=variable):
            _require(variable in visible, "a variable is read outside the loop that made it")
        case ir.Reduce() | ir.Scan() | ir.BlockReduce():
            name, axis = value.name, value.axis
            _require(
                name in ir.REDUCTIONS & _operations(value.dtype),
                f"there is no reduction {name!r} of {value.dtype}",
            )
            _require(axis in visible, "a reduction is outside the loop over its axis")
        case ir.Edge(axis=axis):
            _require(axis in visible, "the end of a tile is read outside the loop over its axis")
        case ir.Dot(operands=(lhs, rhs, start), axis=axis):
            _require(
                len(lhs.axes) == len(rhs.axes) == len(value.axes) == 2
                and axis in set(lhs.axes) & set(rhs.axes),
                "each factor of a dot needs the shared axis and one of its own",
            )
            _require(set(start.axes) <= set(value.axes), "a dot starts from a tile of other axes")
        case ir.Apply(name="where", operands=(condition, _, _)):
            _require(condition.dtype is DType.BOOL, "the condition of `where` must be BOOL")
        case ir.Apply(name="bitcast", operands=(x,)):
            _require(
                x.dtype.bits == value.dtype.bits and DType.BOOL not in (x.dtype, value.dtype),
                f"{x.dtype} cannot be bitcast to {value.dtype}",
            )
        case ir.Apply(name=name, operands=operands) if name != "cast":
            dtype = operands[0].dtype
            _require(name in _operations(dtype), f"there is no operation {name!r} on {dtype}")
            arity = 1 if name in _UNARY else 2
            _require(len(operands) == arity, f"{name!r} takes {arity} operands")


def _operations(dtype: DType) -> frozenset[str]:
    if dtype.is_float:
        return ir.COMPARISONS | ir.ARITHMETIC | ir.FLOAT_OPERATIONS
    if dtype.is_integer:
        return ir.COMPARISONS | ir.ARITHMETIC | ir.BIT_OPERATIONS | ir.INTEGER_OPERATIONS
    return ir.COMPARISONS | ir.BIT_OPERATIONS | {"minimum", "maximum"}
