"""A step's small inputs and results, on their way between the host and the device.

A step evicts the interpreter from every cache, after which one NumPy call takes as long as dozens
of lines of plain Python. So values travel as arrays and memory views.
"""

from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from tilework.dtypes import DType
from tilework.llm.step import STEP_INPUTS
from tilework.runtime import Executable, MemoryResource
from tilework.runtime.memory import ALIGNMENT, HostBuffer

TYPECODES = {
    name: {DType.INT32: "i", DType.INT64: "q", DType.FP32: "f"}[dtype]
    for name, (dtype, _) in STEP_INPUTS.items()
}

Values: TypeAlias = "Mapping[str, array[Any]]"


class Mirror:
    """A device's buffer and the host's copy of it. Where they can be, they are the same memory."""

    def __init__(self, memory: MemoryResource, nbytes: int) -> None:
        self.buffer = buffer = memory.allocate(nbytes)
        self._is_shared = isinstance(buffer, HostBuffer)
        self.host = buffer.array if isinstance(buffer, HostBuffer) else np.zeros(nbytes, np.uint8)

    def upload(self) -> None:
        if not self._is_shared:
            self.buffer.write(self.host)

    def download(self, nbytes: int) -> None:
        if nbytes and not self._is_shared:
            self.host[:nbytes] = self.buffer.read(nbytes)


class Inputs:
    """`STEP_INPUTS`, as parts of one buffer that one transfer fills. Each keeps its values."""

    def __init__(self, executable: Executable, memory: MemoryResource) -> None:
        self._executable, self._memory = executable, memory
        self._parts: dict[str, Any] = {name: array(code) for name, code in TYPECODES.items()}
        self._is_bound = False

    def capacity(self, name: str) -> int:
        return len(self._parts[name])

    def write(self, values: Values) -> None:
        for name, each in values.items():
            if len(each) > len(self._parts[name]) or not self._is_bound:
                self._grow(values)
            self._parts[name][: len(each)] = each
        self._mirror.upload()

    def _grow(self, values: Values) -> None:
        self._is_bound = False
        sizes = [
            max(len(part), 2 * len(values.get(name, ())), 1) * part.itemsize
            for name, part in self._parts.items()
        ]
        *starts, end = accumulate((size + -size % ALIGNMENT for size in sizes), initial=0)
        mirror = self._mirror = Mirror(self._memory, end)
        for position, (name, old) in enumerate(self._parts.items()):
            start, size = starts[position], sizes[position]
            self._executable.bind(position, mirror.buffer.view(start, size))
            part = mirror.host[start : start + size].data.cast(TYPECODES[name])  # type: ignore[call-overload]
            part[: len(old)] = old
            self._parts[name] = part
        self._is_bound = True
