"""A device over a C driver with streams, modules and graphs. CUDA and HIP name the same calls."""

import ctypes
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from dataclasses import dataclass
from typing import Any

from tilework.backends.gpu.device import Dispatch, GpuDevice
from tilework.backends.gpu.memory import TRANSFER_BYTES, DeviceMemory
from tilework.errors import ArgumentError, DeviceError, OutOfMemoryError
from tilework.lower.c_family import ENTRY
from tilework.lower.loops import CHUNK_BYTES
from tilework.runtime import (
    Binary,
    ConstructionKey,
    DeviceId,
    ExecutionContext,
    HostBuffer,
    HostMemory,
)
from tilework.runtime.host import Bytes
from tilework.tile import GpuTarget

# The parameters of each call. Handles and the device's addresses are as wide as pointers.
SIGNATURES: Mapping[str, Sequence[Any]] = {
    "allocate": (c_void_p, c_size_t),
    "free": (c_void_p,),
    "allocate_pinned": (c_void_p, c_size_t, c_uint),
    "free_pinned": (c_void_p,),
    "upload": (c_void_p, c_void_p, c_size_t, c_void_p),
    "download": (c_void_p, c_void_p, c_size_t, c_void_p),
    "copy": (c_void_p, c_void_p, c_size_t, c_void_p),
    "create_stream": (c_void_p, c_uint),
    "destroy_stream": (c_void_p,),
    "synchronize": (c_void_p,),
    "load_module": (c_void_p, c_char_p),
    "unload_module": (c_void_p,),
    "get_function": (c_void_p, c_void_p, c_char_p),
    "launch": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "begin_capture": (c_void_p, c_int),
    "end_capture": (c_void_p, c_void_p),
    "destroy_graph": (c_void_p,),
    "instantiate": (c_void_p, c_void_p, c_ulonglong),
    "destroy_instance": (c_void_p,),
    "launch_instance": (c_void_p, c_void_p),
}
# Both drivers give these the same numbers.
_OUT_OF_MEMORY, _NON_BLOCKING_STREAM, _RELAXED_CAPTURE = 2, 1, 2


class Resource:
    """A handle or an address. It goes back to the driver with the last reference to this."""

    def __init__(self, value: int) -> None:
        # ctypes passes this attribute in the object's place.
        self._as_parameter_ = c_void_p(value)
        self.value = value


class Driver(ABC):
    """One device's view of a library. `names` gives its function for each of `SIGNATURES`."""

    def __init__(self, library: Any, names: Mapping[str, str]) -> None:
        self._names = names
        self._functions = {call: getattr(library, names[call]) for call in SIGNATURES}
        for call, function in self._functions.items():
            function.argtypes = SIGNATURES[call]

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """Within this, the calling thread's calls go to this device."""

    @abstractmethod
    def describe(self, status: int) -> str:
        """What an error's number means."""

    def check(self, status: int, function: str) -> None:
        if status == _OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"The device has too little memory for `{function}`. Let go of some tensors."
            )
        if status:
            raise DeviceError(f"The driver's `{function}` failed: {self.describe(status)}.")

    def call(self, call: str, *arguments: Any) -> None:
        with self.current():
            self.check(self._functions[call](*arguments), self._names[call])

    def create(self, call: str, *arguments: Any, undo: str | None = None) -> Resource:
        """What a call writes to its first parameter."""
        result = c_void_p()
        self.call(call, ctypes.byref(result), *arguments)
        return self.own(result, undo)

    def own(self, handle: c_void_p, undo: str | None) -> Resource:
        resource = Resource(handle.value or 0)
        if undo:
            weakref.finalize(resource, self._release, undo, handle).atexit = False
        return resource

    def _release(self, undo: str, handle: c_void_p) -> None:
        # After a kernel's fault every call fails, and the call that met it has said so.
        # After `fork`, `current` refuses.
        with suppress(DeviceError):
            self.call(undo, handle)

    def new_stream(self) -> Resource:
        return self.create("create_stream", _NON_BLOCKING_STREAM, undo="destroy_stream")


class Stream(ExecutionContext):
    def __init__(self, device: GpuDevice[Any], driver: Driver) -> None:
        super().__init__(device)
        self.driver, self.handle = driver, driver.new_stream()

    def queue(self, call: str, *arguments: Any) -> None:
        self.driver.call(call, *arguments, self.handle)

    def synchronize(self) -> None:
        self.queue("synchronize")


class PinnedMemory(HostMemory):
    """Pages that stay where they are, so that the device can copy them on its own."""

    def __init__(self, driver: Driver) -> None:
        super().__init__(device_accessible=True)
        self._driver = driver

    def reserve_bytes(self, nbytes: int) -> memoryview:
        pages = self._driver.create("allocate_pinned", nbytes, 0, undo="free_pinned")
        array: Any = (ctypes.c_uint8 * nbytes).from_address(pages.value)
        array.owner = pages
        return memoryview(array)


class DriverMemory(DeviceMemory[Resource]):
    def __init__(self, stream: Stream, pinned: PinnedMemory, capacity: int) -> None:
        super().__init__(capacity)
        self._stream, self._pinned = stream, pinned

    def reserve(self, nbytes: int) -> Resource:
        return self._stream.driver.create("allocate", nbytes, undo="free")

    def address_of(self, block: Resource) -> int:
        return block.value

    def upload(self, block: Resource, offset: int, data: Bytes) -> None:
        # The host fills one part while the device takes the last.
        in_flight: HostBuffer | None = None
        for start in range(0, data.nbytes, TRANSFER_BYTES):
            part = data[start : start + TRANSFER_BYTES]
            staged = self._pinned.allocate(part.nbytes)
            staged.write(part)
            if in_flight:
                self._stream.synchronize()
            self._stream.queue("upload", block.value + offset + start, staged.address, part.nbytes)
            in_flight = staged
        self._stream.synchronize()

    def download(self, block: Resource, offset: int, data: Bytes) -> None:
        staged = self._pinned.allocate(min(data.nbytes, TRANSFER_BYTES))
        for start in range(0, data.nbytes, TRANSFER_BYTES):
            part, source = data[start : start + TRANSFER_BYTES], block.value + offset + start
            try:
                self._stream.queue("download", staged.address, source, part.nbytes)
            finally:
                # Even on Ctrl-C, or the copy could land in pages that an upload has taken since.
                self._stream.synchronize()
            part[:] = staged.array[: part.nbytes]

    def copy(self, target: Resource, to: int, source: Resource, offset: int, nbytes: int) -> None:
        self._stream.queue("copy", target.value + to, source.value + offset, nbytes)


@dataclass(frozen=True)
class LoadedKernel:
    module: Resource
    function: Resource


class DriverDevice(GpuDevice[LoadedKernel]):
    """A subclass supplies `properties`, `identity`, `emit` and `listings`."""

    # Whether kernels learn the size of their shared memory from the launch.
    has_dynamic_scratchpad = False

    def __init__(
        self, key: ConstructionKey, id: DeviceId, target: GpuTarget, driver: Driver, capacity: int
    ) -> None:
        super().__init__(key, id, target)
        self.context = self._stream = Stream(self, driver)
        self.pinned_memory = pinned = PinnedMemory(driver)
        self.device_memory = DriverMemory(self._stream, pinned, capacity)

    def load_kernel(self, binary: Binary) -> LoadedKernel:
        driver = self._stream.driver
        module = driver.create("load_module", binary.code, undo="unload_module")
        return LoadedKernel(module, driver.create("get_function", module, ENTRY.encode()))

    def record(self, dispatches: Sequence[Dispatch[LoadedKernel]]) -> Callable[[], None]:
        return _Replay(self._stream, [self._launch_of(each) for each in dispatches])

    def _launch_of(self, dispatch: Dispatch[LoadedKernel]) -> "_Launch":
        if any(not isinstance(x, int) and x.address % CHUNK_BYTES for x in dispatch.arguments):
            raise ArgumentError(
                f"On {self}, a buffer must start at a multiple of {CHUNK_BYTES} bytes. "
                "Bind a copy of the view."
            )
        words = [x if isinstance(x, int) else x.address for x in dispatch.arguments]
        shared = dispatch.binary.scratch_bytes if self.has_dynamic_scratchpad else 0
        return _Launch(dispatch.handle, dispatch.groups, dispatch.binary.threads, shared, words)


@dataclass(frozen=True)
class _Launch:
    kernel: LoadedKernel
    groups: int
    threads: int
    shared_bytes: int
    words: Sequence[int]

    def queue(self, driver: Driver, stream: Resource) -> None:
        words = (ctypes.c_uint64 * len(self.words))(*self.words)
        first = ctypes.addressof(words)
        pointers = (c_void_p * len(words))(*range(first, first + ctypes.sizeof(words), 8))
        shape = self.groups, 1, 1, self.threads, 1, 1, self.shared_bytes
        driver.call("launch", self.kernel.function, *shape, stream, pointers, None)


class _Replay:
    """A graph costs more to build than to run once, so launches become one when they repeat."""

    def __init__(self, stream: Stream, launches: Sequence[_Launch]) -> None:
        self._stream, self._launches = stream, launches
        self._has_run = False
        self._instance: Resource | None = None

    def __call__(self) -> None:
        if self._has_run and len(self._launches) > 1:
            self._instance = self._instance or self._capture()
            self._stream.queue("launch_instance", self._instance)
        else:
            self._queue(self._stream.handle)
        self._has_run = True

    def _queue(self, stream: Resource) -> None:
        for launch in self._launches:
            launch.queue(self._stream.driver, stream)

    def _capture(self) -> Resource:
        # On a stream of its own it catches no other thread's work, and in the relaxed mode it
        # forbids no thread to allocate or free meanwhile.
        driver, handle = self._stream.driver, c_void_p()
        stream = driver.new_stream()
        driver.call("begin_capture", stream, _RELAXED_CAPTURE)
        try:
            self._queue(stream)
        finally:
            driver.call("end_capture", stream, ctypes.byref(handle))
            graph = driver.own(handle, "destroy_graph")
        return driver.create("instantiate", graph, 0, undo="destroy_instance")


def target_value(name: str, models: Sequence[object], index: int) -> str:
    """The schedule value of device `index`. Only devices of equal `models` share one."""
    first = models.index(models[index])
    return f"{name}_{first}" if first else name
