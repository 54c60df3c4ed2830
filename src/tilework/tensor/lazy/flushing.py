"""Computing pending values."""

from collections.abc import Sequence
from contextvars import ContextVar

from tilework.dtypes import Array
from tilework.errors import TileworkError, TraceError
from tilework.runtime import Buffer, Device
from tilework.runtime.locks import ForkSafeLock
from tilework.tensor.lazy import views
from tilework.tensor.lazy.donation import find_donations, uninterrupted
from tilework.tensor.lazy.plans import Plan, find_plan
from tilework.tensor.lazy.values import Recording, Value, by_id, gather

# Held while a recording is gathered and while one runs in place, so that no thread follows a
# pending value back to a buffer that is being overwritten.
_lock = ForkSafeLock()
# A constant of this size is not stored merely because something read a part of it.
_VAST_BYTES = 1 << 28
_CONSTANTS = ("zeros", "ones", "full", "empty", "arange")

# If it is set, it collects the values whose data Python has looked at, or computed with.
reads = ContextVar[set[Value] | None]("reads", default=None)


def buffer_of(value: Value) -> Buffer:
    if value.buffer is None or reads.get() is not None:
        flush([value])
    assert value.buffer is not None
    return value.buffer


def read(value: Value) -> Array:
    """A copy of its stored bytes."""
    return buffer_of(value).read(value.nbytes)


def flush(values: Sequence[Value]) -> None:
    """Give each value a buffer, with at most one Program for each device."""
    if (log := reads.get()) is not None:
        log.update(x for value in values for x in gather([value], value.device).leaves)
    wanted: dict[Device, list[Value]] = {}
    for value in values:
        if value.buffer is not None:
            continue
        if value.failure is not None:
            raise type(value.failure)(*value.failure.args)
        if value.device is None:
            raise TraceError(
                "A traced tensor has no data, so Python cannot read it or branch on it. "
                "Use `where`, or return the tensor and read it outside the traced function."
            )
        if 0 in value.type.shape and not value.nbytes:
            value.fill(value.device.device_memory.allocate(0, value.type.dtype))
        elif (place := views.locate(value)) is None:
            wanted.setdefault(value.device, []).append(value)
        elif place[0].buffer is None:
            wanted.setdefault(value.device, []).append(place[0])
        else:
            views.share(value, *place)
    # A reference that lingered here would keep a leaf from being donated.
    place = None
    for device, group in wanted.items():
        while first := _compute(group, device):
            flush(first)
            del first
    if wanted:
        # Views of what has just been computed are left, at least.
        flush(values)


def _compute(wanted: list[Value], device: Device) -> list[Value]:
    """Compute `wanted`, or else give the values that have to be computed before them."""
    with _lock:
        recording = gather(wanted, device)
        # It would be an input that no step reads. The caller asks again for the others.
        for x in wanted:
            if x.step is None:
                return []
        # Keep what the user still holds too, or a loop that prints its loss would redo every step.
        asked = set(wanted)
        outputs = [x for x in recording.computed if x in asked or (x.handles and _is_dear(x))]
        if donations := find_donations(recording, outputs):
            if first := _apart_from_risk(recording, [outputs[target] for _, target in donations]):
                return first
            if plan := find_plan(recording, outputs, donations, device):
                with uninterrupted():
                    _run_in_place(plan, recording, outputs)
                return []
    if outputs:
        plan = find_plan(recording, outputs, (), device)
        assert plan is not None
        _run(plan, recording, outputs)
    return []


def _is_dear(value: Value) -> bool:
    """A view of what is held anyway costs nothing to read again, and may be vast to store."""
    root = views.viewed(value)
    if root is not value:
        return not root.handles
    step = value.step
    return step is None or step.form.name not in _CONSTANTS or value.nbytes < _VAST_BYTES


def _apart_from_risk(recording: Recording, updated: Sequence[Value]) -> list[Value]:
    """What to compute first, so that no run both overwrites a buffer and may raise."""
    # An assignment's indices were checked where it was made.
    risky = [
        x
        for x in recording.computed
        if (step := x.step) is not None and step.form.checks_indices and not step.form.is_write
    ]
    if not risky:
        return []
    earliest = min(risky, key=by_id)
    return [x for x in updated if x.id < earliest.id] or [earliest]


def _run(plan: Plan, recording: Recording, outputs: Sequence[Value]) -> None:
    inputs = [value.buffer or buffer_of(value) for value in recording.leaves]
    scalars = tuple([scalar for step in recording.steps for scalar in step.scalars])
    for value, buffer in zip(outputs, plan.run(inputs, scalars), strict=True):
        value.fill(buffer)


def _run_in_place(plan: Plan, recording: Recording, outputs: Sequence[Value]) -> None:
    flush(recording.leaves)
    try:
        _run(plan, recording, outputs)
    except TileworkError as error:
        # Memory is allocated before any kernel runs. After anything else the old state is gone.
        if not isinstance(error, MemoryError):
            for value in outputs:
                value.fail(error)
        raise
