"""Tensors that are computed only if something needs them, however long they wait."""

from collections.abc import Callable

from tilework.runtime import get_device
from tilework.tensor.lazy import stream
from tilework.tensor.tensor import DeviceLike, Tensor


def deferred(make: Callable[[], Tensor], device: DeviceLike = None) -> Tensor:
    """What `make` creates from numbers alone. No stream holds it, so no drain computes it."""
    if stream.tracing.get():
        return make()
    device, token = get_device(device), stream.tracing.set(True)
    try:
        x = make()
    finally:
        stream.tracing.reset(token)
    for value in stream.gather([x.value], None).computed:
        value.device = device
    return x
