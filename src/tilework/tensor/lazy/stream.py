"""Each thread's recorded operations wait here until a result is needed, or too much is waiting."""

import itertools
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar

from tilework.errors import OutOfMemoryError, TileworkError
from tilework.ir import OperationIr, Scalar, TensorType
from tilework.runtime import Buffer, Device
from tilework.tensor.lazy.flushing import buffer_of, flush, read
from tilework.tensor.lazy.forms import Form, Parts, form_of
from tilework.tensor.lazy.tape import Entry, Tape, taping
from tilework.tensor.lazy.values import (
    Pending,
    Recording,
    Step,
    Value,
    common_device,
    gather,
)
from tilework.tensor.lazy.views import viewed

__all__ = [
    "Recording", "Value", "buffer_of", "common_device", "drain", "flush", "follow", "gather",
    "is_building", "leaf", "next_id", "read", "record", "record_copy", "tracing",
]  # fmt: skip

# With `MOST_PENDING` values pending a stream is drained, and remembers the operations that led up
# to that point. With `LEAST_PENDING` it is drained wherever those come again. So a loop is cut at
# the same place in its body each time, and its graphs repeat.
LEAST_PENDING = 48
MOST_PENDING = 160
_MOST_CUTS = 256
_TRAIL_MASK = (1 << 48) - 1
# A stream is also drained if it alone keeps alive this many bytes, in this many buffers.
MOST_PINNED_BYTES = 64 << 20
_FEWEST_PINNED = 3
# More tensors than this are concatenated by copying, so that their number shapes no Program.
_WIDEST_CONCAT = 16

tracing = ContextVar("tracing", default=False)
# Spaced out, to leave ids for the results of a step that has several.
_ids = itertools.count(step=1 << 16)


class _Stream:
    __slots__ = ("cuts", "pending", "trail", "write")

    def __init__(self) -> None:
        self.pending = Pending()
        # A hash of the last few dozen operations' names, and its value at earlier drains.
        self.trail = 0
        self.cuts: set[int] = set()
        self.write: weakref.ref[Value] | None = None

    def is_due(self, form: Form) -> bool:
        if is_building():
            # Nothing may run now, but trace after trace must not fill the list with dead values.
            if len(self.pending) >= 2 * self.pending.kept:
                self.pending.prune()
            return False
        # Each write is a kernel of its own, so several in one Program only add to its variety.
        if form.is_write and self.write and (last := self.write()) and last.pending is self.pending:
            return True
        if self.trail in self.cuts and self._holds(LEAST_PENDING):
            return True
        if self._holds(MOST_PENDING):
            if len(self.cuts) >= _MOST_CUTS:
                self.cuts.clear()
            self.cuts.add(self.trail)
            return True
        if self.pending.allocated < MOST_PINNED_BYTES:
            return False
        inputs = {x for value in self.pending.prune() if (step := value.step) for x in step.inputs}
        pinned = [x.buffer.nbytes for x in inputs if x.buffer is not None and not x.handles]
        self.pending.allocated = sum(pinned) if sum(pinned) < MOST_PINNED_BYTES else 0
        return len(pinned) >= _FEWEST_PINNED and sum(pinned) >= MOST_PINNED_BYTES

    def drain(self) -> None:
        _settle([x for x in self.pending.prune() if x.handles])
        self.pending.clear()
        self.pending.allocated, self.write = 0, None

    def _holds(self, count: int) -> bool:
        return len(self.pending) >= count and len(self.pending.prune()) >= count


class _Local(threading.local):
    def __init__(self) -> None:
        self.stream = _Stream()


_local = _Local()


def is_building() -> bool:
    """Whether operations are recorded for a trace or a gradient, so that none runs unasked."""
    return tracing.get() or taping.get() is not None


def drain() -> None:
    """Compute what this thread has recorded and can still ask for."""
    _local.stream.drain()


def next_id() -> int:
    """Greater than the id of each value so far, and less than that of any to come."""
    return next(_ids)


def leaf(
    type: TensorType, device: Device | None, buffer: Buffer | None = None, owned: bool = False
) -> Value:
    """A value with no history. If the buffer is `owned`, a write may overwrite it."""
    if buffer is not None:
        _local.stream.pending.allocated += buffer.nbytes
    return Value(next(_ids), type, device, buffer, None, None, owned)


def record(
    form: Form, inputs: tuple[Value, ...], scalars: tuple[Scalar, ...], device: Device | None
) -> list[Value]:
    """The results of one operation. `device` places one without inputs."""
    stream = _local.stream
    pending, tape = stream.pending, None
    if inputs:
        device = inputs[0].device
    for x in inputs:
        if x.device is not device:
            device = common_device(inputs)
        # A chain that passed from thread to thread would be counted by none of them.
        if x.pending is not pending and x.pending is not None:
            _settle([x])
        if x.tape is not None:
            tape = x.tape
    if form.parts and (device is None or tape is not None or is_building()):
        return follow(form.parts, inputs, scalars, device)
    if device is None:
        return _results(Step(next(_ids), form, inputs, scalars), None, None, tape)

    # Most steps are let through without a call.
    if (
        len(pending) >= (LEAST_PENDING if stream.trail in stream.cuts else MOST_PENDING)
        or form.is_write
        or pending.allocated >= MOST_PINNED_BYTES
    ) and stream.is_due(form):
        stream.drain()
    if len(inputs) > _WIDEST_CONCAT and form.is_join and not (tape or is_building()):
        return [_join(inputs, form.results[0], device)]
    stream.trail = (stream.trail * 2 + form.mark) & _TRAIL_MASK
    results = _results(Step(next(_ids), form, inputs, scalars), device, pending, tape)
    for value in results:
        pending.append(weakref.ref(value))
    if form.is_write:
        stream.write = pending[-1]
    return results


def follow(
    parts: Parts, inputs: Sequence[Value], scalars: tuple[Scalar, ...], device: Device | None
) -> list[Value]:
    """Record the parts one by one. Gives the results of the last, or `inputs` if there is none."""
    values, results = [*inputs], [*inputs]
    for form, places in parts:
        own, scalars = scalars[: form.scalar_count], scalars[form.scalar_count :]
        results = record(form, tuple(map(values.__getitem__, places)), own, device)
        values += results
    return results


def record_copy(
    operation: OperationIr, operands: Sequence[Value | Scalar], device: Device | None
) -> list[Value]:
    """The results of a graph's operation on these operands."""
    inputs = tuple(x for x in operands if isinstance(x, Value))
    scalars = tuple(x for x in operands if isinstance(x, Scalar))
    return record(form_of(operation), inputs, scalars, device)


def _results(
    step: Step, device: Device | None, pending: Pending | None, tape: Tape | None
) -> list[Value]:
    types = step.form.results
    if len(types) == 1:
        results = [Value(step.id, types[0], device, None, step, pending)]
    else:
        results = [
            Value(id, type, device, None, step, pending) for id, type in enumerate(types, step.id)
        ]
        step.results = [weakref.ref(value) for value in results]
    if tape is not None:
        tape.add(Entry.of(step, results))
    return results


def _settle(values: list[Value]) -> None:
    """Compute values that nobody has asked for. An error waits until its own value is read."""
    values = [x for x in values if not _can_wait(x)]
    with suppress(TileworkError):
        return flush(values)
    for value in values:
        try:
            flush([value])
        except OutOfMemoryError:
            continue
        except TileworkError as error:
            value.fail(error)
    return None


def _can_wait(value: Value) -> bool:
    """Whether it is one step from buffers, and would take more memory than any of those."""
    if (step := value.step) is None:
        return True
    roots = [viewed(x) for x in step.inputs]
    return not step.form.is_write and all(
        x.buffer is not None and x.nbytes <= value.nbytes for x in roots
    )


def _join(parts: Sequence[Value], type: TensorType, device: Device) -> Value:
    buffer = device.device_memory.allocate(sum(x.nbytes for x in parts), type.dtype)
    offset = 0
    for part in parts:
        nbytes = part.nbytes
        buffer.view(offset, nbytes).copy_from(buffer_of(part).view(0, nbytes))
        offset += nbytes
    return leaf(type, device, buffer, owned=True)
