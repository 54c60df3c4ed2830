"""The devices that the conformance suite runs on."""

import struct
from functools import cache, partial

import pytest

from conformance import missing
from conformance.emulation import EmulatedExecutable, require_emulator
from tilework.backends.cpu.device import CpuDevice
from tilework.backends.cpu.instruction_sets import named_processor
from tilework.backends.cpu.llvm import Processor, host_processor
from tilework.errors import DeviceError
from tilework.runtime import DeviceId, DeviceRegistry, DeviceType, get_device

# Each device's instruction set. qemu knows the Arm processors by LLVM's names for them.
_X86 = {"vnni": "avx512vnni", "portable": "sse4"} | {x: x for x in ("avx512", "avxvnni", "avx2")}
_ARM = ("sdot", "neon")


class SelfContainedCpu(CpuDevice):
    """Checks each kernel of each test, since a call to a missing helper would crash the run."""

    def emit(self, function):
        binary = super().emit(function)
        assert undefined_symbols(binary.code) == []
        return binary


class EmulatedCpu(SelfContainedCpu):
    def load(self, program, threads=None):
        return EmulatedExecutable(program, self.processor)


def processor_of(name):
    if name in _ARM:
        return named_processor(name, "aarch64-unknown-linux-gnu")
    if name in _X86:
        return named_processor(_X86[name], "x86_64-unknown-linux-gnu")
    return host_processor()


@cache
def build_cpu(name):
    """A device that generates code for this instruction set, whether or not it can run here."""
    id, registry = DeviceId(DeviceType.CPU), DeviceRegistry()
    kind, processor = EmulatedCpu if name in _ARM else SelfContainedCpu, processor_of(name)
    if name in _X86 and host_processor().architecture == "x86_64":
        processor = Processor(host_processor().triple, processor.name, processor.features)
    registry.register_device(id, lambda key: kind(key, id, processor, f"CPU {name}"))
    return registry.get_device(id)


def _runnable_cpu(name):
    if name in _ARM:
        require_emulator()
    elif missing := processor_of(name).features - host_processor().features:
        pytest.skip(f"The host lacks {', '.join(sorted(missing))}.")
    elif name in _X86 and _instructions(name) == _instructions("host"):
        pytest.skip("The host uses these very instructions.")
    return build_cpu(name)


def _instructions(name):
    return build_cpu(name).target.dot_instructions


def undefined_symbols(code):
    """What an ELF object imports. Objects of other formats are not looked into."""
    if not code.startswith(b"\x7fELF"):
        return []
    table, size, count = struct.unpack_from("<Q10xHH", code, 0x28)
    # Each section's type, offset, size and linked section.
    sections = [struct.unpack_from("<4xI16xQQI", code, table + i * size) for i in range(count)]
    _, start, length, link = next(section for section in sections if section[0] == 2)
    names = code[sections[link][1] :]
    symbols = struct.iter_unpack("<I2xH16x", code[start : start + length])
    return [names[at : names.index(0, at)].decode() for at, home in symbols if at and not home]


def simulated(name):
    """A device that needs no GPU, where its software driver is installed."""
    try:
        return get_device(name)
    except DeviceError as error:
        missing(error)


# Each function gives a device, or skips the test where that device cannot run.
# A host that could run "vnni" uses those very instructions.
DEVICES = {
    name: partial(_runnable_cpu, name)
    for name in ("host", "avx512", "avxvnni", "avx2", "portable", "sdot", "neon")
} | {name: partial(simulated, name) for name in ("opencl", "webgpu")}

# The device and the kernel variant of each entry that needs real hardware.
HARDWARE = {
    "cuda": ("cuda", None),
    "cuda-matrix": ("cuda", "matrix"),
    "rocm": ("rocm", None),
    "metal": ("metal", None),
}

# Entries that run only when `--device` names them, as each takes a cluster.
REMOTE = ("ray",)


@cache
def present():
    """The entries that this machine is expected to run. Absent hardware adds no tests at all."""
    has = DeviceRegistry.instance().has_device
    # On Apple hardware, WebGPU's adapters are the Metal devices.
    software = [name for name in DEVICES if name != "webgpu" or not has("metal")]
    return [*software, *(name for name, (id, _) in HARDWARE.items() if has(id))]
