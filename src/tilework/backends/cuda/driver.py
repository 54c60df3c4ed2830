"""NVIDIA's driver library."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

from tilework.backends.cuda.target import Architecture
from tilework.backends.gpu.driver import Driver, Resource
from tilework.backends.gpu.memory import expect_process
from tilework.errors import DeviceError, MissingPackageError

# A name without its suffix is that of an older function, with 32-bit sizes or other parameters.
NAMES = {
    "allocate": "cuMemAlloc_v2",
    "free": "cuMemFree_v2",
    "allocate_pinned": "cuMemHostAlloc",
    "free_pinned": "cuMemFreeHost",
    "upload": "cuMemcpyHtoDAsync_v2",
    "download": "cuMemcpyDtoHAsync_v2",
    "copy": "cuMemcpyDtoDAsync_v2",
    "create_stream": "cuStreamCreate",
    "destroy_stream": "cuStreamDestroy_v2",
    "synchronize": "cuStreamSynchronize",
    "load_module": "cuModuleLoadData",
    "unload_module": "cuModuleUnload",
    "get_function": "cuModuleGetFunction",
    "launch": "cuLaunchKernel",
    "begin_capture": "cuStreamBeginCapture_v2",
    "end_capture": "cuStreamEndCapture",
    "destroy_graph": "cuGraphDestroy",
    "instantiate": "cuGraphInstantiateWithFlags",
    "destroy_instance": "cuGraphExecDestroy",
    "launch_instance": "cuGraphLaunch",
}
# From `CUdevice_attribute`, and from `CUfunction_attribute`.
_MULTIPROCESSORS, _MAJOR, _MINOR, _MOST_SHARED_BYTES = 16, 75, 76, 97
_DYNAMIC_SHARED_BYTES = 8
_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Library:
    """The calls that need no context."""

    def __init__(self) -> None:
        try:
            self.functions: Any = ctypes.CDLL(_DRIVER)
        except OSError as error:
            raise DeviceError(
                f"NVIDIA's driver ({_DRIVER}) was not found. Install it. "
                + MissingPackageError.remedy("cuda")
            ) from error
        self._process = os.getpid()
        self.call("cuInit", 0)

    def describe(self, status: int) -> str:
        text = c_char_p()
        self.functions.cuGetErrorString(status, byref(text))
        return f"{(text.value or b'unknown').decode()} (error {status})"

    def call(self, function: str, *arguments: Any) -> None:
        expect_process(self._process)
        if status := getattr(self.functions, function)(*arguments):
            raise DeviceError(f"The driver's `{function}` failed: {self.describe(status)}.")

    def ask(self, function: str, *arguments: Any, type: Any = c_int) -> int:
        answer = type()
        self.call(function, byref(answer), *arguments)
        return int(answer.value)

    def architecture(self, index: int) -> Architecture:
        device = self.ask("cuDeviceGet", index)
        major, minor, scratchpad_bytes, compute_units = (
            self.ask("cuDeviceGetAttribute", attribute, device)
            for attribute in (_MAJOR, _MINOR, _MOST_SHARED_BYTES, _MULTIPROCESSORS)
        )
        return Architecture(10 * major + minor, scratchpad_bytes, compute_units)


class CudaDriver(Driver):
    """It works in the device's primary context, which other libraries in the process share."""

    def __init__(self, library: Library, index: int) -> None:
        super().__init__(library.functions, NAMES)
        self._library = library
        device, name = library.ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        library.call("cuDeviceGetName", name, len(name), device)
        self.name = name.value.decode()
        self.memory_bytes = library.ask("cuDeviceTotalMem_v2", device, type=c_size_t)
        self._context = c_void_p(library.ask("cuDevicePrimaryCtxRetain", device, type=c_void_p))

    @contextmanager
    def current(self) -> Iterator[None]:
        # The thread gets its own context back, which another library may rely on.
        self._library.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._library.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def describe(self, status: int) -> str:
        return self._library.describe(status)

    def allow_scratchpad(self, function: Resource, nbytes: int) -> None:
        with self.current():
            self._library.call("cuFuncSetAttribute", function, _DYNAMIC_SHARED_BYTES, nbytes)
