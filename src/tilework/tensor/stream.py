"""Recorded operations wait here until a result is needed, and then run as one Graph.

A pending value refers to its operands, so what nobody can ask for any more is never computed, and
threads that share no tensors share nothing.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilework.dtypes import Array, storage_bytes
from tilework.errors import DeviceError, TraceError
from tilework.ir import (
    Graph,
    GraphBuilder,
    OperationIr,
    Scalar,
    TensorIr,
    TensorType,
    make_operation,
)
from tilework.runtime import Buffer, Device
from tilework.tensor.execution import compile_program, run_program

# A longer chain runs at once, so that a loop which never reads a result does not grow for ever.
MAX_DEPTH = 128

tracing = ContextVar("tracing", default=False)
_ids = itertools.count()


class Step(NamedTuple):
    operation: OperationIr
    operands: tuple["Value | Scalar", ...]


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """A tensor's contents: a buffer, the step that will fill one, or a placeholder in a trace."""

    tensor: TensorIr
    # None for a placeholder and all that follows from one: those never get a buffer.
    device: Device | None
    buffer: Buffer | None = None
    step: Step | None = None
    depth: int = 0
    # The Tensor that was handed out for it. While that lives, the value may still be asked for.
    handle: Callable[[], object] | None = None

    @property
    def is_held(self) -> bool:
        return self.handle is not None and self.handle() is not None


def leaf(type: TensorType, device: Device | None, buffer: Buffer | None = None) -> Value:
    return Value(TensorIr(next(_ids), *type), device, buffer)


def record(
    name: str,
    operands: Sequence[Value | Scalar],
    attributes: Mapping[str, Any],
    device: Device | None = None,
) -> list[Value]:
    """The results of an operation of the table. `device` places one without tensor operands."""
    uses = [x.tensor if isinstance(x, Value) else x for x in operands]
    return _defer(make_operation(name, uses, attributes, _ids), operands, device)


def record_copy(
    operation: OperationIr, operands: Sequence[Value | Scalar], device: Device | None
) -> list[Value]:
    """The results of a graph's operation on these operands."""
    results = [TensorIr(next(_ids), x.shape, x.dtype, x.status) for x in operation.results]
    return _defer(operation.replace(outputs=results), operands, device)


def _defer(
    operation: OperationIr, operands: Sequence[Value | Scalar], device: Device | None
) -> list[Value]:
    inputs = [x for x in operands if isinstance(x, Value)]
    if inputs:
        device = common_device(inputs)
    if device is not None and any(x.depth >= MAX_DEPTH for x in inputs):
        flush(inputs)
    step = Step(operation, tuple(operands))
    depth = 1 + max((x.depth for x in inputs), default=0)
    return [
        Value(TensorIr(x.id, x.shape, x.dtype), device, step=step, depth=depth)
        for x in operation.results
    ]


def common_device(values: Iterable[Value]) -> Device | None:
    """None if any is a placeholder: a trace runs where its arguments turn out to be."""
    devices = {value.device for value in values}
    if None in devices:
        return None
    if len(devices) > 1:
        raise DeviceError(
            f"The tensors are on different devices: {', '.join(sorted(map(str, devices)))}. "
            "Move them to one with `x.to_device(...)`."
        )
    return devices.pop()


@dataclass(frozen=True)
class Recording:
    """The steps that lead to some values, in the order in which they were recorded."""

    steps: list[Step]
    computed: list[Value]
    leaves: list[Value]

    def to_graph(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        donations: Iterable[tuple[int, int]] = (),
    ) -> Graph:
        builder = GraphBuilder()
        nodes = {x.tensor.id: builder.input(x.tensor.shape, x.tensor.dtype) for x in inputs}
        given = set(nodes)
        for operation, operands in self.steps:
            arguments = [x if isinstance(x, Scalar) else nodes[x.tensor.id] for x in operands]
            results = builder.copy(operation, arguments)
            for result, node in zip(operation.results, results, strict=True):
                if result.id not in given:
                    nodes[result.id] = node
        return builder.build([nodes[x.tensor.id] for x in outputs], donations)


def gather(outputs: Sequence[Value], device: Device | None) -> Recording:
    """Follow `outputs` back through the steps that are pending on `device`."""
    steps: dict[int, Step] = {}
    computed, leaves = [], []
    seen = set()
    stack = list(reversed(outputs))
    while stack:
        value = stack.pop()
        if value in seen:
            continue
        seen.add(value)
        # Read once: another thread may be flushing the same value.
        step = value.step
        if step is None or value.device is not device:
            leaves.append(value)
        else:
            computed.append(value)
            steps[step.operation.results[0].id] = step
            stack += [x for x in reversed(step.operands) if isinstance(x, Value)]
    return Recording([steps[order] for order in sorted(steps)], computed, leaves)


def flush(values: Sequence[Value]) -> None:
    """Give each value a buffer, with one Program for each device."""
    for device in dict.fromkeys(value.device for value in values if value.buffer is None):
        if device is None:
            raise TraceError(
                "A traced tensor has no data, so Python cannot read it or branch on it. "
                "Use `where`, or return the tensor and read it outside the traced function."
            )
        _flush_on(device, [x for x in values if x.device is device and x.buffer is None])


def _flush_on(device: Device, wanted: list[Value]) -> None:
    recording = gather(wanted, device)
    # Keep what the user still holds too, or a loop that prints its loss would redo every step.
    asked = set(wanted)
    outputs = [x for x in recording.computed if x in asked or x.is_held]
    if not outputs:
        return
    graph = recording.to_graph(recording.leaves, outputs)
    inputs = [buffer_of(value) for value in recording.leaves]
    buffers = run_program(compile_program(graph, device), device, inputs, graph.scalars, {})
    for value, buffer in zip(outputs, buffers, strict=True):
        value.buffer = buffer
        value.step, value.depth = None, 0


def buffer_of(value: Value) -> Buffer:
    if value.buffer is None:
        flush([value])
    assert value.buffer is not None
    return value.buffer


def read(value: Value) -> Array:
    """A copy of its stored bytes."""
    shape: Any = value.tensor.shape
    return buffer_of(value).read(storage_bytes(value.tensor.dtype, shape))
