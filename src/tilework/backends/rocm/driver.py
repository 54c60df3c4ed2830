"""The HIP runtime."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char, c_char_p, c_int, c_size_t
from typing import Any

from tilework.backends.gpu.driver import Driver
from tilework.backends.gpu.memory import expect_process
from tilework.backends.rocm.libraries import load_library
from tilework.backends.rocm.target import Architecture
from tilework.errors import DeviceError

NAMES = {
    "allocate": "hipMalloc",
    "free": "hipFree",
    "allocate_pinned": "hipHostMalloc",
    "free_pinned": "hipHostFree",
    "upload": "hipMemcpyHtoDAsync",
    "download": "hipMemcpyDtoHAsync",
    "copy": "hipMemcpyDtoDAsync",
    "create_stream": "hipStreamCreateWithFlags",
    "destroy_stream": "hipStreamDestroy",
    "synchronize": "hipStreamSynchronize",
    "load_module": "hipModuleLoadData",
    "unload_module": "hipModuleUnload",
    "get_function": "hipModuleGetFunction",
    "launch": "hipModuleLaunchKernel",
    "begin_capture": "hipStreamBeginCapture",
    "end_capture": "hipStreamEndCapture",
    "destroy_graph": "hipGraphDestroy",
    "instantiate": "hipGraphInstantiateWithFlags",
    "destroy_instance": "hipGraphExecDestroy",
    "launch_instance": "hipGraphLaunch",
}
# The suffix fixes the layout of what it writes as that of ROCm 6.0.
_GET_PROPERTIES = "hipGetDevicePropertiesR0600"
_NO_DEVICE = 100


class Properties(ctypes.Structure):
    """`hipDeviceProp_t`: 1472 bytes, with these fields at 0, 288, 308, 388 and 1160."""

    _fields_ = (
        ("name", c_char * 256),
        ("", c_char * 32),
        ("memory_bytes", c_size_t),
        ("", c_char * 12),
        ("wavefront", c_int),
        ("", c_char * 76),
        ("compute_units", c_int),
        ("", c_char * 768),
        ("target_id", c_char * 256),
        ("", c_char * 56),
    )

    @property
    def architecture(self) -> Architecture:
        name = self.target_id.decode().partition(":")[0]
        return Architecture(name, self.wavefront, self.compute_units)


class Library:
    """The calls that belong to no device."""

    def __init__(self) -> None:
        self.functions, self._process = load_library("amdhip64"), os.getpid()
        self.functions.hipGetErrorString.restype = c_char_p
        if not hasattr(self.functions, _GET_PROPERTIES):
            raise DeviceError("The HIP runtime is older than ROCm 6. Install a later release.")

    def describe(self, status: int) -> str:
        return f"{self.functions.hipGetErrorString(status).decode()} (error {status})"

    def call(self, function: str, *arguments: Any) -> None:
        expect_process(self._process)
        status = getattr(self.functions, function)(*arguments)
        if status == _NO_DEVICE:
            raise DeviceError(
                "The HIP runtime finds no AMD GPU. Check that the amdgpu driver is loaded, and "
                "that this user may open /dev/kfd and /dev/dri."
            )
        if status:
            raise DeviceError(f"The driver's `{function}` failed: {self.describe(status)}.")

    def ask(self, function: str) -> int:
        answer = c_int()
        self.call(function, byref(answer))
        return answer.value

    def properties(self, index: int) -> Properties:
        properties = Properties()
        self.call(_GET_PROPERTIES, byref(properties), index)
        return properties


class HipDriver(Driver):
    def __init__(self, library: Library, index: int) -> None:
        super().__init__(library.functions, NAMES)
        self._library, self._index = library, index

    @contextmanager
    def current(self) -> Iterator[None]:
        # The thread gets its own device back, which another library may rely on.
        previous = self._library.ask("hipGetDevice")
        self._library.call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._library.call("hipSetDevice", previous)

    def describe(self, status: int) -> str:
        return self._library.describe(status)
