"""Views, which need no kernel where their elements are one run of another value's bytes."""

from tilework.runtime import HostBuffer
from tilework.tensor.lazy.values import Value

# A smaller part of a buffer is copied, so that it neither keeps the whole alive nor makes the next
# write to the whole copy that.
_LEAST_SHARE = 1 / 8
# A longer chain of views is computed like anything else, so that it cannot grow for ever.
_LONGEST_CHAIN = 6


def viewed(value: Value) -> Value:
    """The value that `value` is a pending view of, or else itself."""
    for _ in range(_LONGEST_CHAIN):
        if (step := value.step) is None or not step.form.is_view:
            break
        value = step.inputs[0]
    return value


def is_view(value: Value) -> bool:
    return (step := value.step) is not None and step.form.is_view


def locate(value: Value) -> tuple[Value, int] | None:
    """A value that has or will be given a buffer, and where in it the bytes of `value` start."""
    total = 0
    while (step := value.step) is not None and step.form.offset is not None:
        value, total = step.inputs[0], total + step.form.offset
        if value.buffer is not None or (value.handles and not is_view(value)):
            return value, total
    return None


def share(value: Value, source: Value, offset: int) -> None:
    """Give `value` its bytes from those of `source`, which has been computed."""
    base, nbytes = source.base or source, value.nbytes
    assert source.buffer is not None and base.buffer is not None and value.device is not None
    part = source.buffer.view(offset, nbytes)
    # Only kernels on the host take buffers of any alignment.
    is_aligned = offset == 0 or isinstance(part, HostBuffer)
    if is_aligned and nbytes >= base.buffer.nbytes * _LEAST_SHARE:
        value.fill(part, base)
    else:
        copy = value.device.device_memory.allocate(nbytes, value.type.dtype)
        copy.copy_from(part)
        value.fill(copy)
