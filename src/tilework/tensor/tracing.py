"""Tracing a function to a Graph, and compiling it once for all calls."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar

import msgspec

from tilework.errors import ArgumentError, OutOfMemoryError, ShapeError, TraceError
from tilework.ir import (
    Dim,
    Graph,
    TensorType,
    bind_sizes,
    evaluate,
    is_nonnegative,
    normalize_axis,
    slice_margins,
    symbol,
    tensor_type,
)
from tilework.runtime import Buffer, Device, default_device, get_device
from tilework.tensor import stream
from tilework.tensor.execution import Idle, compile_program, pack_constant, run_program
from tilework.tensor.stream import Value
from tilework.tensor.tensor import Tensor, TensorSpec, copy_buffer, expect_tensor

if TYPE_CHECKING:
    from tilework.ops import Precision

Result = TypeVar("Result", bound=Tensor | Sequence[Tensor])
# From an argument's position to the position of the output that it becomes.
Donations: TypeAlias = Mapping[int, int] | Iterable[tuple[int, int]]


def trace(
    function: Callable[..., Tensor | Sequence[Tensor]],
    *arguments: Tensor | TensorSpec,
    donate: Donations = (),
) -> Graph:
    """The graph of `function` on tensors of these types, with a copy of those that it captures."""
    specs = [x if isinstance(x, TensorType) else expect_tensor(x).type for x in arguments]
    traced = _trace(function, specs, dict(donate))
    stream.flush(traced.captured)
    constants = tuple(stream.read(value).tobytes() for value in traced.captured)
    return msgspec.structs.replace(traced.graph, constants=constants)


def jit(
    function: Callable[..., Result],
    *,
    symbolic: Mapping[int, Mapping[int, str]] | None = None,
    donate: Donations = (),
    precision: "Precision | None" = None,
    variant: str | None = None,
) -> "Jitted[Result]":
    """Compile a function of tensors, once for each set of argument types.

    `symbolic={0: {1: "n"}}` makes axis 1 of argument 0 a symbol, whose every value shares one
    Program. `donate={0: 1}` updates argument 0 in place to make output 1, and ends the argument.
    Tensors that the function captures are constants. Each operation gets its implementation of
    `variant`, or else its default one.
    """
    return Jitted(function, symbolic or {}, dict(donate), precision, variant)


@dataclass(frozen=True)
class _Trace:
    graph: Graph
    # The graph's inputs after the arguments.
    captured: list[Value]
    # How the function returned its outputs: a Tensor, a tuple or a list.
    container: type


def _trace(
    function: Callable[..., Any], specs: Sequence[TensorSpec], donate: Mapping[int, int]
) -> _Trace:
    if not all(0 <= position < len(specs) for position in donate):
        raise ArgumentError(f"Cannot donate {list(donate)} of {len(specs)} arguments.")
    placeholders = [stream.leaf(tensor_type(*spec), device=None) for spec in specs]
    token = stream.tracing.set(True)
    try:
        result = function(*map(Tensor, placeholders))
    finally:
        stream.tracing.reset(token)

    container = list if isinstance(result, list) else tuple if isinstance(result, tuple) else Tensor
    tensors = [result] if container is Tensor else result
    if not all(isinstance(x, Tensor) for x in tensors):
        raise TraceError("A traced function must return a Tensor, or a tuple or list of them.")
    outputs = [x.value for x in tensors]
    recording = stream.gather(outputs, device=None)
    arguments = set(placeholders)
    captured = [value for value in recording.leaves if value not in arguments]
    if any(value.device is None for value in captured):
        raise TraceError("The function uses a tensor of another trace. Pass it as an argument.")
    graph = recording.to_graph([*placeholders, *captured], outputs, donate.items())
    return _Trace(graph, captured, container)


class Jitted(Generic[Result]):
    """What `jit` returns. Several threads may call it at once."""

    def __init__(
        self,
        function: Callable[..., Result],
        symbolic: Mapping[int, Mapping[int, str]],
        donate: Mapping[int, int],
        precision: "Precision | None",
        variant: str | None,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._symbolic = {
            position: {axis: symbol(name) for axis, name in axes.items()}
            for position, axes in symbolic.items()
        }
        self._donate = donate
        self._precision = precision
        self._variant = variant
        self.compiled: dict[tuple[Device, tuple[TensorSpec, ...]], Compiled] = {}

    def __call__(self, *arguments: Tensor) -> Result:
        if stream.tracing.get():
            return self._function(*arguments)
        specs = self._specs([expect_tensor(x).type for x in arguments])
        stream.flush([x.value for x in arguments])
        home = stream.common_device(x.value for x in arguments) if arguments else None
        device = get_device(home)
        compiled = self.compiled.get((device, specs))
        if compiled is None:
            with default_device(device):
                traced = _trace(self._function, specs, self._donate)
            compiled = Compiled(traced, device, self._precision, self._variant)
            self.compiled[device, specs] = compiled
        result: Result = compiled.run(arguments)
        return result

    def _specs(self, types: list[TensorSpec]) -> tuple[TensorSpec, ...]:
        for position, axes in self._symbolic.items():
            if not 0 <= position < len(types):
                raise ArgumentError(f"`symbolic` names argument {position}; got {len(types)}.")
            shape = list(types[position].shape)
            for axis, size in axes.items():
                shape[normalize_axis(axis, len(shape))] = size
            types[position] = TensorSpec(tuple(shape), types[position].dtype)
        return tuple(types)


class Compiled:
    """A function's Program for one device and one set of argument types, with its constants."""

    def __init__(
        self, traced: _Trace, device: Device, precision: "Precision | None", variant: str | None
    ) -> None:
        self.graph, self.device, self._container = traced.graph, device, traced.container
        self._scalars = self.graph.scalars
        self._conditions = _size_conditions(self.graph)
        self._idle = Idle()

        count = len(self.graph.inputs) - len(traced.captured)
        self._types = [x.type for x in self.graph.inputs[:count]]
        self._is_symbolic = any(not isinstance(n, int) for x in self._types for n in x.shape)
        constants = frozenset(range(count, len(self.graph.inputs)))
        self.program = compile_program(self.graph, device, precision, variant, constants)

        stream.flush(traced.captured)
        # Holding the values keeps a later donation from overwriting their buffers.
        self._captured = traced.captured
        self._constants = [
            pack_constant(self._fetch(value), spec, device)
            for value, spec in zip(traced.captured, self.program.buffers[count:], strict=False)
        ]

    def run(self, arguments: Sequence[Tensor]) -> Any:
        sizes = self._sizes(arguments)
        donated = dict(self.graph.donations)
        # Likewise for a tensor that is passed twice and donated once.
        values = [None if i in donated else x.value for i, x in enumerate(arguments)]
        types, inputs = {i: arguments[i].type for i in donated}, []
        try:
            for argument, value in zip(arguments, values, strict=True):
                inputs.append(argument.surrender() if value is None else stream.buffer_of(value))
            buffers = run_program(
                self.program,
                self.device,
                inputs + self._constants,
                self._scalars,
                sizes,
                self._idle,
            )
        except OutOfMemoryError:
            # Memory is allocated before any kernel runs, so the state is as it was.
            for i in types.keys() & range(len(inputs)):
                arguments[i].restore(stream.leaf(types[i], self.device, inputs[i]))
            raise

        # Tensors that share a buffer share its value too, so that a donation can tell.
        owners = dict(enumerate([*values, *self._captured]))
        outputs = []
        for x, position, buffer in zip(
            self.graph.outputs, self.program.outputs, buffers, strict=True
        ):
            value = owners.get(position)
            if value is None or value.buffer is not buffer:
                shape = tuple(evaluate(size, sizes) for size in x.shape) if sizes else x.shape
                value = stream.leaf(TensorSpec(shape, x.dtype), self.device, buffer)
                owners[position] = value
            outputs.append(Tensor(value))
        return outputs[0] if self._container is Tensor else self._container(outputs)

    def _sizes(self, arguments: Sequence[Tensor]) -> dict[str, int]:
        if not self._is_symbolic:
            return {}
        sizes: dict[str, Any] = bind_sizes(self._types, [x.type for x in arguments])
        for condition in self._conditions:
            if evaluate(condition, sizes) < 0:
                raise ShapeError(f"The function needs {condition} >= 0, but was given {sizes}.")
        return sizes

    def _fetch(self, value: Value) -> Buffer:
        buffer = stream.buffer_of(value)
        return buffer if value.device is self.device else copy_buffer(buffer, self.device)


def _size_conditions(graph: Graph) -> set[Dim]:
    """What must not be negative for every size to be possible and every slice to lie inside."""
    conditions: set[Dim] = set()
    for op in graph.operations:
        conditions.update(size for x in op.results for size in x.shape)
        if op.name in ("slice", "slice_assign"):
            whole, part = op.nodes()[:2]
            starts, steps = op.attribute("starts"), op.attribute("steps")
            conditions.update(slice_margins(whole.shape, starts, steps, part.shape))
    return {condition for condition in conditions if not is_nonnegative(condition)}
