"""A module's weights as Tilework's tensors, and noticing when they change.

Every call compares a few cheap signs with a `Snapshot`. If any differs, checksums of all the bytes
decide which weights have changed.
"""

import threading
import weakref
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from operator import attrgetter

import torch

from tilework.runtime import Device
from tilework.runtime.host import Bytes
from tilework.tensor import Tensor
from tilework.torch.memory import address, borrow, bytes_of

# A weight's sample is this many evenly spread runs of bytes, from its first byte to its last.
_RUNS, _RUN_BYTES = 8, 64

_version = attrgetter("_version")
_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@dataclass(eq=False)
class Weight:
    """It lives until its storage dies or its bytes are found to have changed. So hold it weakly."""

    tensor: Tensor
    memory: Bytes
    checksum: int


@dataclass
class _Storage:
    # Its address and its length.
    extent: tuple[int, int]
    weights: dict[object, Weight] = field(default_factory=dict)


_storages = weakref.WeakKeyDictionary[torch.UntypedStorage, _Storage]()
_lock = threading.Lock()


def current_weights(tensors: Sequence[torch.Tensor], device: Device) -> list[Weight]:
    """For contiguous tensors. Every graph gets the same `Weight` for the same unchanged bytes."""
    with _lock:
        storages = {x.untyped_storage(): x for x in tensors}
        records = {storage: _review(storage, x) for storage, x in storages.items()}
        return [_find(records[x.untyped_storage()], x, device) for x in tensors]


def _review(storage: torch.UntypedStorage, x: torch.Tensor) -> _Storage:
    """Forget what has changed, and mark the storage so that the next write leaves a trace."""
    extent = address(x) - int(x.storage_offset()) * x.itemsize, storage.nbytes()
    record = _storages.get(storage)
    if record is None or record.extent != extent:
        record = _storages[storage] = _Storage(extent)
    record.weights = {
        key: weight
        for key, weight in record.weights.items()
        if zlib.crc32(weight.memory.data) == weight.checksum
    }
    # A lazy clone makes the storage copy-on-write until something asks to write it. The clone dies
    # at once, so nothing is ever copied. PyTorch refuses for memory that it did not allocate.
    with suppress(RuntimeError):
        torch._lazy_clone(x.detach())
    return record


def _find(record: _Storage, x: torch.Tensor, device: Device) -> Weight:
    key = x.storage_offset(), x.shape, x.dtype, device
    if key not in record.weights:
        memory = bytes_of(x)
        record.weights[key] = Weight(borrow(x, device), memory, zlib.crc32(memory.data))
    return record.weights[key]


class Snapshot:
    """Version counters, copy-on-write marks and samples. A write can escape any one of them."""

    def __init__(self, tensors: Sequence[torch.Tensor], heeds_marks: bool) -> None:
        self._has_version = [not x.is_inference() for x in tensors]
        self._has_mark = [heeds_marks and _is_marked(x) for x in tensors]
        self._runs = [run for x in tensors for run in _runs(bytes_of(x).data)]
        self._versions = [*map(_version, compress(tensors, self._has_version))]
        self._sample = b"".join(self._runs)

    def matches(self, tensors: Sequence[torch.Tensor]) -> bool:
        """The tensors must be at the addresses that they had."""
        return (
            [*map(_version, compress(tensors, self._has_version))] == self._versions
            and all(map(_is_marked, compress(tensors, self._has_mark)))
            and b"".join(self._runs) == self._sample
        )


def _runs(memory: memoryview) -> list[memoryview]:
    if len(memory) <= 4 * _RUNS * _RUN_BYTES:
        return [memory]
    starts = (run * (len(memory) - _RUN_BYTES) // (_RUNS - 1) for run in range(_RUNS))
    return [memory[start : start + _RUN_BYTES] for start in starts]
