"""The CPU as a device."""

import hashlib
import re
from functools import cached_property

from tilework import settings
from tilework.backends.cpu import llvm
from tilework.backends.cpu.entry import emit_kernel
from tilework.backends.cpu.executable import CpuExecutable
from tilework.backends.cpu.instructions import DOT_INSTRUCTIONS
from tilework.backends.cpu.target import CpuTarget
from tilework.lower import Function
from tilework.runtime import (
    Binary,
    ConstructionKey,
    Device,
    DeviceId,
    DeviceProperties,
    Executable,
    Program,
    usable_memory,
)
from tilework.runtime.memory import ALIGNMENT
from tilework.tile import Storage, TileTarget


class CpuDevice(Device):
    """Runs on the host. Its code uses what `processor` has, which may be less than the host does.

    Its tile target is the one registered for `schedule_value`, which is its own unless another
    came first.
    """

    def __init__(
        self,
        key: ConstructionKey,
        id: DeviceId,
        processor: llvm.Processor,
        schedule_value: str = "CPU",
    ) -> None:
        super().__init__(key, id)
        self.processor = processor
        own = CpuTarget(schedule_value, tuple(sorted(processor.features)))
        self._target = self.claim_target(schedule_value, own)

    @property
    def target(self) -> TileTarget:
        return self._target

    @cached_property
    def properties(self) -> DeviceProperties:
        useful = self.processor.features & {f for each in DOT_INSTRUCTIONS for f in each.requires}
        features = tuple(sorted(useful))
        return DeviceProperties(self.processor.name, usable_memory(), settings.threads(), features)

    @cached_property
    def identity(self) -> str:
        triple, name = self.processor.triple, self.processor.name
        features = sorted(self.processor.features)
        return f"LLVM {llvm.VERSION} {triple} {name} {features} {self.target_identity}"

    def emit(self, function: Function) -> Binary:
        # Objects that are loaded together need symbols that differ, so each is named by its code.
        text = emit_kernel(function, "kernel", self.processor)
        digest = hashlib.sha256(text.encode()).hexdigest()[:12]
        symbol = f"{re.sub('[^A-Za-z0-9]', '_', function.name)}_{digest}"
        code = llvm.compile_object(text.replace("@kernel(", f'@"{symbol}"(', 1), self.processor)
        return Binary(symbol, code, function.offsets(Storage.SCRATCH, ALIGNMENT)[1])

    def listings(self, function: Function) -> dict[str, str]:
        text = emit_kernel(function, "kernel", self.processor)
        return {"llvm": text, "assembly": llvm.compile_assembly(text, self.processor)}

    def load(self, program: Program, threads: int | None = None) -> Executable:
        return CpuExecutable(program, self, threads)
