import subprocess
import sys

from tilework.backends.cpu.device import CpuDevice
from tilework.backends.cpu.llvm import host_processor
from tilework.backends.cpu.target import CpuTarget
from tilework.runtime import DeviceId, DeviceRegistry, DeviceType
from tilework.tile import TileTargetRegistry


def identity_with(schedule_value):
    id, registry = DeviceId(DeviceType.CPU), DeviceRegistry()
    registry.register_device(id, lambda key: CpuDevice(key, id, host_processor(), schedule_value))
    return registry.get_device(id).identity


def test_cached_code_is_shared_unless_the_target_was_replaced():
    class Replaced(CpuTarget):
        pass

    TileTargetRegistry.instance().register_target("replaced CPU", Replaced("replaced CPU", ()))
    assert identity_with("CPU") == identity_with("CPU")
    assert identity_with("replaced CPU") != identity_with("replaced CPU")


def test_loaded_code_can_be_collected_from_a_reference_cycle():
    script = (
        "import gc; from tilework.backends.cpu.llvm import Library\n"
        "cycle = [Library([])]; cycle.append(cycle); del cycle; gc.collect()"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
