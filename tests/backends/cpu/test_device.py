import subprocess
import sys

import pytest

from tilework.backends.cpu.device import CpuDevice
from tilework.backends.cpu.instruction_sets import chosen_processor
from tilework.backends.cpu.llvm import host_processor
from tilework.backends.cpu.target import CpuTarget
from tilework.errors import DeviceError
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


def test_code_is_held_to_the_named_instruction_set(monkeypatch):
    name = "sse4" if host_processor().architecture == "x86_64" else "neon"
    monkeypatch.setenv("TILEWORK_ISA", name.upper())
    assert chosen_processor().features == {{"sse4": "sse4.2"}.get(name, name)}
    chosen, other = chosen_processor(), "neon" if name == "sse4" else "sse4"
    monkeypatch.setenv("TILEWORK_ISA", f"{other}, {name}")
    assert chosen_processor() == chosen
    monkeypatch.setenv("TILEWORK_ISA", other)
    with pytest.raises(DeviceError, match=f"use one of .*{name}"):
        chosen_processor()
