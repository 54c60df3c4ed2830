"""Computing pending values."""

from collections.abc import Sequence

from tilework.dtypes import Array
from tilework.errors import TileworkError, TraceError
from tilework.runtime import Buffer, Device
from tilework.runtime.locks import ForkSafeLock
from tilework.tensor import views
from tilework.tensor.donation import find_donations, uninterrupted
from tilework.tensor.execution import run_program
from tilework.tensor.plans import Plan, find_plan
from tilework.tensor.values import Recording, Value, gather

# Held while a recording is gathered and while one runs in place, so that no thread follows a
# pending value back to a buffer that is being overwritten.
_lock = ForkSafeLock()


def buffer_of(value: Value) -> Buffer:
    if value.buffer is None:
        flush([value])
    assert value.buffer is not None
    return value.buffer


def read(value: Value) -> Array:
    """A copy of its stored bytes."""
    return buffer_of(value).read(value.nbytes)


def flush(values: Sequence[Value]) -> None:
    """Give each value a buffer, with at most one Program for each device."""
    wanted: dict[Device, list[Value]] = {}
    later = []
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
        if 0 in value.type.shape:
            value.fill(value.device.device_memory.allocate(0, value.type.dtype))
        elif (place := views.locate(value)) is None:
            wanted.setdefault(value.device, []).append(value)
        elif place[0].buffer is None:
            later.append(value)
            wanted.setdefault(value.device, []).append(place[0])
        else:
            views.share(value, *place)
    # A reference that lingered here would keep a leaf from being donated.
    place = None
    for device, group in wanted.items():
        _compute(group, device)
    if later:
        flush(later)


def _compute(wanted: list[Value], device: Device) -> None:
    with _lock:
        recording = gather(wanted, device)
        # Keep what the user still holds too, or a loop that prints its loss would redo every step.
        outputs = [x for x in recording.computed if x in wanted or (x.handles and _is_dear(x))]
        donations = find_donations(recording, outputs)
        # A run that may raise must not have overwritten anything, so such steps go first.
        risky = _risky(recording, outputs) if donations else []
        if donations and not risky and (plan := find_plan(recording, outputs, donations, device)):
            with uninterrupted():
                return _run_in_place(plan, recording, outputs, device)
    if risky:
        del recording, outputs
        flush(risky)
        del risky
        return flush(wanted)
    if len(recording.leaves) > len([x for x in recording.leaves if x.buffer is not None]):
        flush(recording.leaves)
    if outputs:
        plan = find_plan(recording, outputs, (), device)
        assert plan is not None
        _run(plan, recording, outputs, device)
    return None


def _is_dear(value: Value) -> bool:
    """A view of what is held anyway costs nothing to read again, and may be vast to store."""
    root = views.viewed(value)
    return root is value or not root.handles


def _risky(recording: Recording, outputs: Sequence[Value]) -> list[Value]:
    """An assignment's indices were checked where it was made."""
    return [
        x
        for x in recording.computed
        if (step := x.step) is not None and step.form.checks_indices and not step.form.is_write
    ]


def _run(plan: Plan, recording: Recording, outputs: Sequence[Value], device: Device) -> None:
    inputs = [buffer_of(value) for value in recording.leaves]
    scalars = tuple([scalar for step in recording.steps for scalar in step.scalars])
    template = plan.template
    buffers = run_program(template.program, device, inputs, scalars, plan.sizes, template.idle)
    for value, buffer in zip(outputs, buffers, strict=True):
        value.fill(buffer)


def _run_in_place(
    plan: Plan, recording: Recording, outputs: Sequence[Value], device: Device
) -> None:
    flush(recording.leaves)
    try:
        _run(plan, recording, outputs, device)
    except TileworkError as error:
        # Memory is allocated before any kernel runs. After anything else the old state is gone.
        if not isinstance(error, MemoryError):
            for value in outputs:
                value.fail(error)
        raise
