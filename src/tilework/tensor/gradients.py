"""`grad` and its relatives.

The function runs as ordinary code, on tensors that are marked. What follows from the marks is kept
on a tape, whose graph is differentiated, and the result is recorded like any other operations.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tilework.errors import ArgumentError, DTypeError, ShapeError
from tilework.ir import Custom, Graph, TensorIr, plain_dtype
from tilework.runtime import Device
from tilework.tensor import trees
from tilework.tensor.compiling.custom import gradient_rules
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.replaying import on_tape, replay
from tilework.tensor.lazy.stream import Value
from tilework.tensor.lazy.tape import Entry, Tape, excerpt, taping
from tilework.tensor.lazy.values import by_id
from tilework.tensor.namespace.creation import asarray
from tilework.tensor.subjects import LEAVES, Arrangement, Subjects, Trainable
from tilework.tensor.tensor import Tensor, apply

__all__ = ["grad", "recompute", "stop_gradient", "value_and_grad", "vjp"]

Result = TypeVar("Result")


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a function that gives one number, with respect to the arguments `argnums`.

    A container's gradient has its structure, and a module's is a dict of its trainable parameters'
    names. With `has_aux` the function gives `(number, aux)`, and this gives `(gradient, aux)`.
    """

    def select(value: Any, gradients: Any) -> Any:
        return (gradients, value[1]) if has_aux else gradients

    return _differentiated(function, argnums, has_aux, select)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but it gives `(number, gradient)`, or `((number, aux), gradient)`."""
    return _differentiated(function, argnums, has_aux, lambda *both: both)


def vjp(function: Callable[..., Any], /, *arguments: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(result, pull_back)`, or with `has_aux` `(result, pull_back, aux)`.

    `pull_back` takes the result's gradient, in the result's structure, and gives a tuple of the
    arguments' gradients. It may be called any number of times.
    """
    subjects = Subjects(arguments, range(len(arguments)))
    with on_tape(subjects.values) as tape:
        value, pull_back = _linearize(tape, function, subjects, {}, has_aux, _expect_floats)
    return (value[0], pull_back, value[1]) if has_aux else (value, pull_back)


def stop_gradient(x: Result, /) -> Result:
    """The same tensor, or container of them, but no gradient flows through it."""
    leaves, structure = trees.flatten(x, Tensor)
    if any(isinstance(y, Trainable) for y in trees.statics(structure)):
        raise DTypeError(
            "`stop_gradient` takes tensors. Give it a module's result, or `freeze` it."
        )
    stopped = (
        apply("stop_gradient", y) if plain_dtype(y.dtype).is_float else y.copy() for y in leaves
    )
    result: Result = trees.unflatten(structure, stopped)
    return result


def recompute(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function`, whose inner values a gradient computes again instead of keeping them.

    Python runs it only once, so its random draws and its writes happen once.
    """
    if isinstance(function, Trainable):
        return _Recomputed(function)

    def call(arguments: Sequence[Any], keywords: dict[str, Any]) -> Result:
        if (tape := taping.get()) is None:
            return function(*arguments, **keywords)
        from tilework.autodiff import RECOMPUTE

        start, first_id = len(tape.entries), stream.next_id()
        result = function(*arguments, **keywords)
        graph, inputs, outputs = excerpt(_with_unmarked(tape.cut(start), first_id))
        whole = Custom(RECOMPUTE, graph.inputs, graph.outputs, subgraphs=(graph,))
        tape.add(Entry(whole, inputs, (), outputs))
        return result

    return _wrapper(function, call)


class _Recomputed:
    """A module under `recompute`. A closure would not be copied or pickled with its model."""

    def __init__(self, module: Any) -> None:
        self.__wrapped__ = module

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return recompute(self.__wrapped__.__call__)(*arguments, **keywords)


def _with_unmarked(entries: list[Entry], first_id: int) -> list[Entry]:
    """With the steps since `first_id` that lead to them from no mark, such as a dropout's mask."""
    found: dict[Value, Entry] = {}
    queue = [(x, entry.results[0].device) for entry in entries for x in entry.inputs]
    for value, device in queue:
        step = value.step
        if value.tape or value.handles or value.device is not device or value in found:
            continue
        if step is not None and step.id > first_id and not step.results:
            found[value] = Entry.of(step, [value])
            queue += [(x, device) for x in step.inputs]
    return [found[x] for x in sorted(found, key=by_id)] + entries


def _wrapper(
    function: Callable[..., Any], call: Callable[[Sequence[Any], dict[str, Any]], Result]
) -> Callable[..., Result]:
    if not callable(function):
        raise DTypeError(f"Expected a function, not {function!r}. Pass one, and call the result.")

    # `jit` follows `__wrapped__` to what the function captures.
    @functools.wraps(function, updated=())
    def wrapper(*arguments: Any, **keywords: Any) -> Result:
        return call(arguments, keywords)

    return wrapper


def _differentiated(
    function: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    select: Callable[[Any, Any], Result],
) -> Callable[..., Result]:
    listed: Any = argnums if isinstance(argnums, Sequence) else [argnums]
    try:
        positions = [*map(operator.index, listed)]
    except TypeError:
        raise DTypeError(f"`argnums` cannot be {argnums!r}. Give a position, or a tuple.") from None

    def both(tape: Tape, subjects: Subjects, keywords: dict[str, Any]) -> tuple[Any, Any]:
        value, pull_back = _linearize(tape, function, subjects, keywords, has_aux, _expect_number)
        gradients = pull_back(1.0)
        return value, gradients if listed is argnums else gradients[0]

    def call(arguments: Sequence[Any], keywords: dict[str, Any]) -> Result:
        subjects = Subjects(arguments, positions)
        # Whatever is still held at the end is computed, so all else must be gone by then.
        with on_tape(subjects.values) as tape:
            return select(*both(tape, subjects, keywords))

    return _wrapper(function, call)


def _linearize(
    tape: Tape,
    function: Callable[..., Any],
    subjects: Subjects,
    keywords: dict[str, Any],
    has_aux: bool,
    check: Callable[[Any], None],
) -> "tuple[Any, PullBack]":
    from tilework.autodiff import linearize

    with subjects.marked(tape) as (arguments, marks):
        start = len(tape.entries)
        value = function(*arguments, **keywords)
    if has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
        raise DTypeError(
            f"The function gave a {type(value).__name__}. With `has_aux`, return `(result, aux)`."
        )
    check(result := value[0] if has_aux else value)
    results, structure = trees.flatten(result, Tensor)
    graph, inputs, outputs = excerpt(tape.cut(start), marks, [x.value for x in results])
    captured: list[Value] = []
    forward, backward = linearize(graph, len(marks), len(results), gradient_rules(captured))

    inputs[: len(marks)] = subjects.values
    device = None if stream.tracing.get() else next((x.device for x in outputs), None)
    residuals = [Tensor(x) for x in replay(forward, inputs, device, outputs)[len(outputs) :]]
    constants = [Tensor(x) for x in captured]
    return value, PullBack(backward, residuals, constants, structure, subjects.arrangement, device)


@dataclass(frozen=True, repr=False)
class PullBack:
    """From the gradient of a function's result to those of its arguments."""

    # It takes the residuals, the result's gradients, and what custom rules have captured.
    graph: Graph
    residuals: list[Tensor]
    captured: list[Tensor]
    structure: trees.Structure
    arrangement: Arrangement
    device: Device | None

    def __call__(self, gradient: Any, /) -> tuple[Any, ...]:
        given, structure = trees.flatten(gradient, LEAVES)
        if structure != self.structure:
            raise ArgumentError(
                "The gradient's structure is not the result's. Give a tensor for each of its own."
            )
        seeds = map(self._seed, given, self.graph.inputs[len(self.residuals) :])
        with on_tape():
            inputs = [x.value for x in (*self.residuals, *seeds, *self.captured)]
            device = None if stream.tracing.get() else self.device
            return self.arrangement.of([Tensor(x) for x in replay(self.graph, inputs, device)])

    def _seed(self, given: Any, wanted: TensorIr) -> Tensor:
        dtype = plain_dtype(wanted.dtype)
        if isinstance(given, Tensor):
            seed = given.astype(dtype)
        elif isinstance(given, float):
            seed = apply("full", given, shape=wanted.shape, dtype=dtype, device=self.device)
        else:
            seed = asarray(given, dtype=dtype, device=self.device)
        if seed.shape != wanted.shape:
            raise ShapeError(f"A result of {wanted.type} cannot have a gradient of {seed.type}.")
        return seed


def _expect_number(result: Any) -> None:
    if not isinstance(result, Tensor):
        remedy = "Set `has_aux`" if isinstance(result, tuple) else "Return a Tensor of one number"
        raise DTypeError(f"A {type(result).__name__} has no gradient. {remedy}.")
    if result.size != 1:
        raise ShapeError(f"{result.type} is not one number. Reduce it, or use `vjp`.")
    _expect_floats(result)


def _expect_floats(result: Any) -> None:
    tensors, structure = trees.flatten(result, Tensor)
    others = [type(x).__name__ for x in trees.statics(structure) if x is not None]
    others += [str(x.type) for x in tensors if not plain_dtype(x.dtype).is_float]
    if others:
        raise DTypeError(
            f"A result of {others[0]} has no gradient. Return tensors of floats, and all else as "
            "the second of a pair, with `has_aux`."
        )
