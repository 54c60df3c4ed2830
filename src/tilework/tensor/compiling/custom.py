"""`custom_op`: a function of tensors, from a tile kernel or from a formula for one element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tilework import tile
from tilework.errors import ArgumentError, DTypeError, TraceError
from tilework.ir import Attributes, Custom, Scalar, TensorIr, TensorStatus, TensorType
from tilework.tensor.compiling.captures import Captures, Guard
from tilework.tensor.lazy import stream
from tilework.tensor.tensor import Tensor, TensorSpec, apply, expect_tensor

ResultRule: TypeAlias = Callable[..., TensorSpec]


def custom_op(
    function: Any = None, /, *, result: ResultRule | None = None, name: str | None = None
) -> Any:
    """Make an operation of a `tile.kernel` of `(out, *inputs)`, or of a formula on tiles.

    `result(*specs, **attributes)` gives the type of the result. By default a kernel's is that of
    its first input, and a formula's that of its operands, which are broadcast and promoted.
    Keyword arguments are attributes. Saved graphs know it by `name`, by default the function's.
    """
    if function is None:
        return functools.partial(custom_op, result=result, name=name)
    return CustomOp(function, result, name)


class CustomOp:
    """What `custom_op` returns. Defining a name again replaces what it meant before."""

    def __init__(self, function: Any, result: ResultRule | None, name: str | None) -> None:
        from tilework.ops import custom

        is_kernel = isinstance(function, tile.Source)
        source = function.function if is_kernel else function
        if not callable(source):
            raise DTypeError(f"`custom_op` takes a kernel or a function, not {function!r}.")
        functools.update_wrapper(self, source, updated=())
        label = name or getattr(source, "__name__", "")
        if not label.isidentifier():
            raise ArgumentError(
                f"{label!r} cannot name an operation. Give an identifier as `name`."
            )
        # The prefix keeps it apart from the library's operations, of today and to come.
        self.name = custom.PREFIX + label
        self._source = source
        self._definition = custom.Definition(self.name, self._trace, is_kernel, result)
        custom.define(self._definition)

    @functools.cached_property
    def _guard(self) -> Guard:
        return Captures([self._source]).numbers_guard()

    def _check_captures(self) -> None:
        """Each Program holds them as constants, so two Programs would disagree."""
        if not self._guard.holds():
            raise TraceError(
                f"A number that {self.name} captures has changed since its first use. "
                "Pass it as an operand or a keyword, or define the operation again."
            )

    def _trace(self, /, *arguments: Any, **attributes: Any) -> Any:
        self._check_captures()
        return self._source(*arguments, **attributes)

    def __call__(self, *operands: Any, **attributes: Any) -> Tensor:
        tensors = [x for x in operands if not isinstance(x, bool | int | float)]
        if not [*map(expect_tensor, tensors)]:
            raise ArgumentError(f"{self.name} needs a tensor, whose device it runs on.")
        self._check_captures()
        if not self._definition.is_kernel:
            operands = _promote(operands)
        given = [x.value if isinstance(x, Tensor) else Scalar(x) for x in operands]
        uses = [x if isinstance(x, Scalar) else TensorIr(i, *x.type) for i, x in enumerate(given)]
        frozen = Attributes(attributes)
        types = tuple(TensorType((), x.dtype) if isinstance(x, Scalar) else x.type for x in uses)
        result = TensorIr(len(uses), *self._definition.check(types, frozen), TensorStatus.NOT_INIT)
        operation = Custom(self.name, tuple(uses), (result,), frozen)
        return Tensor(stream.record_copy(operation, given, None)[0])


def _promote(operands: Sequence[Any]) -> tuple[Tensor, ...]:
    """Give them all the type that their sum would have."""
    first = next(x for x in operands if isinstance(x, Tensor))
    dtypes = {x.dtype if isinstance(x, Tensor) else None for x in operands}
    if len(dtypes) == 1:
        return tuple(operands)
    dtype: Any = functools.reduce(lambda a, b: apply("add", a, b), operands, first).dtype
    return tuple(
        x.astype(dtype)
        if isinstance(x, Tensor)
        else apply("full", x, shape=(), dtype=dtype, device=first.device)
        for x in operands
    )
