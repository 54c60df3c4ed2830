"""A graph's Program with its constants in place, called on tensors."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary, ref

import msgspec

from tilework.errors import OutOfMemoryError, ShapeError
from tilework.ir import (
    Custom,
    Dim,
    Drop,
    Expr,
    Graph,
    TensorType,
    bind_sizes,
    estimated,
    evaluate,
    is_nonnegative,
    make_operation,
)
from tilework.ir.conditions import open_conditions
from tilework.ir.generalization import sizes_of
from tilework.runtime import Buffer, BufferSpec, Device, Program
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.execution import Idle, compile_program, pack_constant, run_program
from tilework.tensor.lazy.stream import Recording, Value, leaf
from tilework.tensor.tensor import Tensor, copy_buffer

if TYPE_CHECKING:
    from tilework.ops import Precision

_MOST_SHAPES = 256
# Temporaries of this size cost more to keep than a Program does to load again.
_LARGE_BYTES = 1 << 25


@dataclass
class Constant:
    buffer: Buffer
    # Holding the value that owns the buffer keeps a later write from overwriting it.
    owner: Value | None


class Shared:
    """What the traces of one function have in common, for as long as any of them needs it."""

    def __init__(self) -> None:
        self._idle = WeakValueDictionary[tuple[int, Device], Idle]()
        self._constants = WeakValueDictionary[object, Constant]()
        self._steps = WeakValueDictionary[object, _Origin]()
        self._latest: Callable[[], Idle | None] = lambda: None

    def idle(self, program: Program, device: Device) -> Idle:
        """The caller must hold `program` for as long as it holds this."""
        return self._idle.setdefault((id(program), device), Idle())

    def take_turn(self, idle: Idle) -> None:
        """Free the last taker's temporaries, or a step would hold a set for each shape of batch."""
        if (latest := self._latest()) is not idle:
            self._latest = ref(idle)
            if latest:
                latest.clear()

    def constants(
        self, values: Sequence[Value], specs: Sequence[BufferSpec], device: Device
    ) -> list[Constant]:
        keys = [(x, spec, device) for x, spec in zip(self._origins(values), specs, strict=False)]
        found = {key: self._constants.get(key) for key in keys}
        # Together, since one may be a step on the way to the next.
        stream.flush([value for value, key in zip(values, keys, strict=True) if not found[key]])
        constants = []
        for value, key in zip(values, keys, strict=True):
            if (constant := found[key]) is None:
                own = stream.buffer_of(value)
                buffer = own if value.device is device else copy_buffer(own, device)
                buffer = pack_constant(buffer, key[1], device)
                constant = Constant(buffer, value if buffer is own else None)
                found[key] = self._constants[key] = constant
            constants.append(constant)
        return constants

    def _origins(self, values: Sequence[Value]) -> list[object]:
        """Equal for values that come by the same steps from the same data, as `w.T` does."""
        origins: dict[int, object] = {}
        for recording in recordings_of(values):
            origins.update((x.id, x) for x in recording.leaves)
            for step in recording.steps:
                inputs = [origins[x.id] for x in step.inputs]
                for index in range(len(step.form.results)):
                    key = step.form.parts or step.form.operation, step.scalars, index, *inputs
                    origins.setdefault(step.id + index, self._steps.setdefault(key, _Origin(key)))
        return [origins[x.id] for x in values]


@dataclass(eq=False)
class _Origin:
    """A step from other origins. It is compared by identity, however long the way to it."""

    key: object


def recordings_of(values: Sequence[Value]) -> list[Recording]:
    """What leads to them, on each of their devices."""
    devices = {x.device for x in values}
    return [stream.gather([x for x in values if x.device is each], each) for each in devices]


@dataclass(frozen=True)
class Options:
    precision: "Precision | None" = None
    variant: str | None = None
    shared: Shared = field(default_factory=Shared)


class Signature(msgspec.Struct, frozen=True, dict=True):
    """What a graph takes and gives."""

    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    # None of these may be negative.
    conditions: tuple[Dim, ...]

    @classmethod
    def of(cls, graph: Graph, argument_count: int) -> "Signature":
        inputs, outputs = graph.inputs[:argument_count], graph.outputs
        conditions = tuple(sorted(_size_conditions(graph), key=str))
        return cls(tuple(x.type for x in inputs), tuple(x.type for x in outputs), conditions)

    @cached_property
    def _known(self) -> dict[tuple[TensorType, ...], tuple[dict[str, int], list[TensorType]]]:
        return {}

    def fit(self, types: tuple[TensorType, ...]) -> tuple[dict[str, int], list[TensorType]]:
        """The symbols' values and the outputs' types for these arguments, if it can take them."""
        if known := self._known.get(types):
            return known
        sizes: dict[str, Any] = bind_sizes(self.inputs, types)
        for condition in self.conditions:
            if evaluate(condition, sizes) < 0:
                raise ShapeError(
                    f"The function needs {condition} >= 0, but was given {sizes}. "
                    "Call it without symbols to see which operation cannot take that."
                )
        outputs = [
            TensorType(tuple([evaluate(size, sizes) for size in x.shape]), x.dtype)
            for x in self.outputs
        ]
        if len(self._known) >= _MOST_SHAPES:
            self._known.clear()
        self._known[types] = sizes, outputs
        return sizes, outputs


class Compiled:
    """The graph's inputs are arguments, `variable_count` more, and `constants`.

    Its last `update_count` outputs are state, which stays in the buffers that it came in. Several
    threads may run it at once.
    """

    def __init__(
        self,
        graph: Graph,
        constants: Sequence[Value],
        device: Device,
        options: Options,
        variable_count: int = 0,
        update_count: int = 0,
    ) -> None:
        self.graph, self.device = graph, device
        count = len(graph.inputs) - len(constants)
        packable = frozenset(range(count, len(graph.inputs)))
        self.program = compile_program(graph, device, options.precision, options.variant, packable)
        self._idle = options.shared.idle(self.program, device)
        self._shared = options.shared
        self._takes_turns = update_count > 0 and _temporary_bytes(self.program) >= _LARGE_BYTES
        self._constants = options.shared.constants(constants, self.program.buffers[count:], device)
        self._buffers = [constant.buffer for constant in self._constants]
        self._scalars = graph.scalars
        self._result_count = len(graph.outputs) - update_count
        self._donated = {source for source, to in graph.donations if to < self._result_count}
        signature = Signature.of(graph, count - variable_count)
        self.fit = signature.fit
        is_symbolic = any(not isinstance(n, int) for x in signature.inputs for n in x.shape)
        self._fixed = None if is_symbolic else self.fit(signature.inputs)

    def run(self, arguments: Sequence[Tensor], inputs: list[Buffer]) -> list[Tensor]:
        """`inputs` are the arguments' and variables' buffers, whose fixed sizes are checked."""
        sizes, types = self._fixed or self.fit(tuple([x.type for x in arguments]))
        inputs += self._buffers
        device = self.device
        if self._takes_turns:
            self._shared.take_turn(self._idle)
        if self._donated:
            buffers = self._run_in_place(arguments, inputs, sizes)
        else:
            buffers = run_program(self.program, device, inputs, self._scalars, sizes, self._idle)
        outputs: list[Tensor] = []
        for buffer in buffers[: self._result_count]:
            outputs.append(Tensor(leaf(types[len(outputs)], device, buffer, True)))
        return outputs

    def _run_in_place(
        self, arguments: Sequence[Tensor], inputs: list[Buffer], sizes: dict[str, int]
    ) -> list[Buffer]:
        donated, ended = self._donated, []
        # A tensor that is passed twice and donated once must be copied, as it is while this holds.
        held = [x.value for position, x in enumerate(arguments) if position not in donated]
        try:
            for position in donated:
                inputs[position] = arguments[position].surrender()
                ended.append(position)
            return run_program(self.program, self.device, inputs, self._scalars, sizes, self._idle)
        except OutOfMemoryError:
            # Memory is allocated before any kernel runs, so the state is as it was.
            for position in ended:
                x = arguments[position]
                x.restore(leaf(x.type, self.device, inputs[position], True))
            raise
        finally:
            del held


def buffers_of(tensors: Sequence[Tensor]) -> tuple[Device | None, list[Buffer]]:
    """The device that they share, if there are any, and their bytes, computed now if need be."""
    device = None
    buffers: list[Buffer] = []
    for x in tensors:
        value = x._value
        if value is None or value.buffer is None or (buffers and value.device is not device):
            values = [x.value for x in tensors]
            device = stream.common_device(values)
            stream.flush(values)
            return device, [stream.buffer_of(value) for value in values]
        device = value.device
        buffers.append(value.buffer)
    return device, buffers


def _temporary_bytes(program: Program) -> int:
    return sum(max(map(estimated, tenants)) for tenants in program.temporaries)


def _size_conditions(graph: Graph) -> set[Dim]:
    """What must not be negative for every size to be possible and every rule to hold."""
    symbolic = [op for op in graph.operations if any(isinstance(n, Expr) for n in sizes_of(op))]
    uses = {(op.name, op.attributes, *(x.type for x in op.nodes())): op for op in symbolic}
    sizes = {size for op in uses.values() for x in op.results for size in x.shape}
    with open_conditions() as conditions:
        for op in uses.values():
            if not isinstance(op, Custom | Drop):
                make_operation(op.name, op.operands, op.attributes, itertools.count())
    return conditions | {size for size in sizes if not is_nonnegative(size)}
