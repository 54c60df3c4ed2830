"""A device that lowers kernels for its own target, and has the CPU compile and run them."""

from functools import cached_property

from tilework.lower import Function
from tilework.runtime import (
    Binary,
    ConstructionKey,
    Device,
    DeviceId,
    DeviceProperties,
    DeviceRegistry,
    DeviceType,
    Executable,
    Program,
    get_device,
)
from tilework.tile import TileTarget

from tilework_toy.target import ToyTarget

TOY = DeviceType("toy")


def discover() -> None:
    """A real back end loads its driver here, or raises `DeviceError` saying what to install."""
    DeviceRegistry.instance().register_device(DeviceId(TOY), ToyDevice)


class ToyDevice(Device):
    """It keeps `Device`'s memory resources, which are the host's."""

    def __init__(self, key: ConstructionKey) -> None:
        super().__init__(key, DeviceId(TOY))
        self._host = get_device("cpu")
        self._target = self.claim_target(ToyTarget.value, ToyTarget(self._host.target))

    @cached_property
    def properties(self) -> DeviceProperties:
        return DeviceProperties("Toy", self._host.properties.memory_bytes, 1, ("small-tiles",))

    @property
    def target(self) -> TileTarget:
        return self._target

    @property
    def identity(self) -> str:
        return f"toy {self.target_identity} on {self._host.identity}"

    def emit(self, function: Function) -> Binary:
        return self._host.emit(function)

    def listings(self, function: Function) -> dict[str, str]:
        return self._host.listings(function)

    def load(self, program: Program, threads: int | None = None) -> Executable:
        return self._host.load(program, threads=1)
