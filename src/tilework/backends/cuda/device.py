"""An NVIDIA GPU."""

from functools import cached_property, partial

from tilework.backends.cuda import nvrtc
from tilework.backends.cuda.dialect import CUDA
from tilework.backends.cuda.driver import CudaDriver, Library
from tilework.backends.cuda.target import Architecture
from tilework.backends.gpu.driver import DriverDevice, LoadedKernel, target_value
from tilework.errors import DeviceError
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
    needed, supported = nvrtc.version()[0], library.ask("cuDriverGetVersion") // 1000
    if supported < needed:
        raise DeviceError(
            f"The driver supports CUDA {supported}, but NVRTC writes code for CUDA {needed}. "
            f"Update the driver, or run `pip install 'cuda-bindings[all]=={supported}.*'`."
        )
    models = [library.architecture(index) for index in range(library.ask("cuDeviceGetCount"))]
    for index, architecture in enumerate(models):
        id, value = DeviceId(DeviceType.CUDA, index), target_value("CUDA", models, index)
        build = partial(CudaDevice, id=id, library=library, architecture=architecture, value=value)
        registry.register_device(id, build)


class CudaDevice(DriverDevice):
    has_dynamic_scratchpad = True

    def __init__(
        self,
        key: ConstructionKey,
        id: DeviceId,
        library: Library,
        architecture: Architecture,
        value: str,
    ) -> None:
        if architecture.capability not in nvrtc.capabilities():
            raise DeviceError(
                f"NVRTC {nvrtc.version()[0]} cannot compile for {architecture.name}. "
                "Install a release of `cuda-bindings[all]` that supports this GPU."
            )
        self._architecture, self._driver = architecture, CudaDriver(library, id.index)
        target = architecture.target(value)
        super().__init__(key, id, target, self._driver, self._driver.memory_bytes)

    @cached_property
    def properties(self) -> DeviceProperties:
        driver, architecture = self._driver, self._architecture
        units = sorted({each.name.split(".")[0] for each in architecture.matrix_instructions})
        features = architecture.name, *["cp.async"] * (self.target.blocking.stages > 1), *units
        return DeviceProperties(
            driver.name, driver.memory_bytes, architecture.compute_units, features
        )

    @cached_property
    def identity(self) -> str:
        return f"CUDA {self._architecture.name} NVRTC {nvrtc.version()} {self.target_identity}"

    def emit(self, function: Function) -> Binary:
        writer = CWriter(function, CUDA)
        compiled = nvrtc.compile_source(writer.text, function.name, self._architecture.name)
        return self.binary(function, compiled.cubin, writer.scratchpad_bytes)

    def listings(self, function: Function) -> dict[str, str]:
        source = CWriter(function, CUDA).text
        compiled = nvrtc.compile_source(source, function.name, self._architecture.name)
        return {"source": source, "ptx": compiled.ptx}

    def load_kernel(self, binary: Binary) -> LoadedKernel:
        kernel = super().load_kernel(binary)
        self._driver.allow_scratchpad(kernel.function, binary.scratch_bytes)
        return kernel
