"""The CPU back end: LLVM generates the code, and a native team of threads runs it."""

from tilework import settings
from tilework.runtime import ConstructionKey, Device, DeviceId, DeviceRegistry, DeviceType


def register() -> None:
    id = DeviceId(DeviceType.CPU)

    def build(key: ConstructionKey) -> Device:
        from tilework.backends.cpu.device import CpuDevice
        from tilework.backends.cpu.instruction_sets import chosen_processor
        from tilework.backends.cpu.team import load_walkers

        if settings.instruction_sets():
            load_walkers()
        return CpuDevice(key, id, chosen_processor())

    DeviceRegistry.instance().register_device(id, build)
