"""Devices with a GPU's target and no GPU: one interprets kernels, and one only notes them."""

import os

import numpy as np

from tilework.backends.gpu import DeviceMemory, GpuDevice
from tilework.lower.interpreter import interpret
from tilework.runtime import DeviceId, DeviceRegistry, DeviceType


class _Block:
    def __init__(self, nbytes):
        # NaN as any float.
        self.bytes = np.full(nbytes, 0xFF, np.uint8)


class _Memory(DeviceMemory):
    def __init__(self):
        super().__init__(1 << 30)

    def reserve(self, nbytes):
        return _Block(nbytes)

    def upload(self, block, offset, data):
        block.bytes[offset : offset + data.nbytes] = data

    def download(self, block, offset, data):
        data[:] = block.bytes[offset : offset + data.nbytes]

    def copy(self, target, to, source, offset, nbytes):
        self.upload(target, to, source.bytes[offset : offset + nbytes])


class _Zeros(_Memory):
    def download(self, block, offset, data):
        data[:] = 0


class NotingDevice(GpuDevice):
    """It keeps each kernel that it is given in `functions`. It runs none, and every result is 0."""

    def __init__(self, key, id, target):
        super().__init__(key, id, target)
        self.device_memory, self.functions = _Zeros(), []
        # No cache may answer for it.
        self._identity = os.urandom(16).hex()

    @classmethod
    def build(cls, target):
        """`target.value` must be one that no unlike target has in this process."""
        id, registry = DeviceId(DeviceType("simulated")), DeviceRegistry()
        registry.register_device(id, lambda key: cls(key, id, target))
        return registry.get_device(id)

    @property
    def identity(self):
        return self._identity

    def emit(self, function):
        self.functions.append(function)
        return self.binary(function, b"%d" % (len(self.functions) - 1), 0)

    def listings(self, function):
        return {}

    def load_kernel(self, binary):
        return self.functions[int(binary.code)]

    def record(self, dispatches):
        return lambda: None


class InterpretingDevice(NotingDevice):
    """`ran` lists the kernels that it has run."""

    def __init__(self, key, id, target):
        super().__init__(key, id, target)
        self.device_memory, self.ran = _Memory(), []

    def record(self, dispatches):
        def argument(x):
            return x if isinstance(x, int) else x.block.bytes[x.offset : x.offset + x.nbytes]

        def run():
            for each in dispatches:
                self.ran.append(each.handle)
                interpret(each.handle, [argument(x) for x in each.arguments])

        return run
