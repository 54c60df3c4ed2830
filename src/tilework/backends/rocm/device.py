"""An AMD GPU."""

from functools import cached_property, partial

from tilework.backends.gpu.driver import DriverDevice, target_value
from tilework.backends.rocm import hiprtc
from tilework.backends.rocm.driver import HipDriver, Library
from tilework.backends.rocm.target import HIP
from tilework.lower import Function
from tilework.lower.c_family import CWriter
from tilework.runtime import (
    Binary,
    ConstructionKey,
    DeviceId,
    DeviceProperties,
    DeviceRegistry,
    DeviceType,
)


def discover(registry: DeviceRegistry) -> None:
    library = Library()
    models = [library.properties(i).architecture for i in range(library.ask("hipGetDeviceCount"))]
    for index in range(len(models)):
        id, value = DeviceId(DeviceType.ROCM, index), target_value("ROCM", models, index)
        registry.register_device(id, partial(RocmDevice, id=id, library=library, value=value))


class RocmDevice(DriverDevice):
    def __init__(self, key: ConstructionKey, id: DeviceId, library: Library, value: str) -> None:
        self._reported = reported = library.properties(id.index)
        self._architecture = reported.architecture
        # hiprtc is released with the runtime, and its own version does not follow releases.
        self._version = library.ask("hipRuntimeGetVersion")
        hiprtc.check_architecture(self._architecture.name)
        target, driver = self._architecture.target(value), HipDriver(library, id.index)
        super().__init__(key, id, target, driver, reported.memory_bytes)

    @cached_property
    def properties(self) -> DeviceProperties:
        reported = self._reported
        features = self._architecture.name, f"wave{reported.wavefront}"
        name = reported.name.decode(errors="replace")
        return DeviceProperties(name, reported.memory_bytes, reported.compute_units, features)

    @cached_property
    def identity(self) -> str:
        return f"ROCm {self._architecture.name} HIP {self._version} {self.target_identity}"

    def emit(self, function: Function) -> Binary:
        writer = CWriter(function, HIP)
        code = hiprtc.compile_source(writer.text, function.name, self._architecture.name)
        return self.binary(function, code, writer.scratchpad_bytes)

    def listings(self, function: Function) -> dict[str, str]:
        return {"source": CWriter(function, HIP).text}
