"""`custom_op`: a function of tensors, from a tile kernel or from a formula for one element."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from tilework import tile
from tilework.errors import ArgumentError, DTypeError, ShapeError, TraceError
from tilework.ir import Attributes, Custom, Node, Scalar, TensorIr, TensorStatus, TensorType, replay
from tilework.tensor import trees
from tilework.tensor.compiling.captures import Captures, Guard
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.stream import Value
from tilework.tensor.tensor import Tensor, TensorSpec, apply, expect_tensor
from tilework.tensor.tracing import Trace

if TYPE_CHECKING:
    from tilework.autodiff import Entry, Use

ResultRule: TypeAlias = Callable[..., TensorSpec]
GradientRule = TypeVar("GradientRule", bound=Callable[..., Any])

# By the name of each operation that has been defined, its user's rule if it has one.
_gradients: dict[str, Callable[..., Any] | None] = {}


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
        _gradients[self.name] = None

    def gradient(self, rule: GradientRule) -> GradientRule:
        """A decorator. `rule(gradient, result, *operands, **attributes)` works on tensors.

        From the result's gradient it gives each operand's, or `None` for one that has none.
        """
        from tilework.ops import custom

        if _gradients[self.name] is not None:
            # This makes compiled functions trace again.
            custom.define(self._definition)
        _gradients[self.name] = rule
        return rule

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


def gradient_rules(captured: list[Value]) -> "dict[str, Entry]":
    """The users' rules, on nodes. What they capture becomes inputs, and is added to `captured`."""
    from tilework.autodiff import Refusal

    def on_nodes(rule: Callable[..., Any]) -> "Entry":
        return functools.partial(_apply_rule, rule, captured)

    refusal = Refusal("Give it a rule with its `gradient` decorator")
    return {name: on_nodes(rule) if rule else refusal for name, rule in _gradients.items()}


def _apply_rule(
    rule: Callable[..., Any], captured: list[Value], use: "Use", *given: Node | Scalar
) -> list[Node | None]:
    """`given` is the result's gradient, and then the operands."""
    parts = [given[0], use.result, *given[1:]]
    arguments = [x.value if isinstance(x, Scalar) else x.type for x in parts]
    specs, call = trees.flatten((*arguments, dict(use.op.attributes)), TensorType)
    trace = Trace(rule, specs, call)
    graph, values = trace.to_graph({})
    captured += values
    builder, nodes = use.result.builder, [x for x in parts if isinstance(x, Node)]
    made = replay(graph, nodes + [builder.input(*x.type) for x in values], builder.copy)
    gradients = trees.unflatten(trace.structure, iter(made))
    gradients = [*gradients] if isinstance(gradients, tuple | list) else [gradients]

    def fits(gradient: object, x: Node | Scalar) -> bool:
        if gradient is None or isinstance(x, Scalar):
            return True
        return isinstance(gradient, Node) and gradient.shape in (x.shape, use.result.shape)

    if len(gradients) != len(given) - 1 or not all(map(fits, gradients, given[1:])):
        found = ", ".join(str(getattr(x, "type", x)) for x in gradients)
        raise ShapeError(
            f"The rule of `{use.op}` gave ({found}). Give a gradient of each operand's shape."
        )
    return gradients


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
