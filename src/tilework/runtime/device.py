"""What a device is: its name, and the interface that a back end implements."""

import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from tilework import settings
from tilework.dtypes import DType
from tilework.errors import DeviceError
from tilework.runtime.host import usable_memory
from tilework.runtime.memory import HostMemory, MemoryResource
from tilework.tile import TileTarget, TileTargetRegistry

if TYPE_CHECKING:
    from tilework.lower import Function
    from tilework.runtime.program import Binary, Executable, Program

_TYPE_NAME = "[a-z][a-z0-9_]*"


@dataclass(frozen=True)
class DeviceType:
    """A family of devices, named in any case. A plugin makes its own: `DeviceType("npu")`."""

    name: str

    CPU: ClassVar["DeviceType"]
    CUDA: ClassVar["DeviceType"]
    ROCM: ClassVar["DeviceType"]
    METAL: ClassVar["DeviceType"]
    OPENCL: ClassVar["DeviceType"]
    WEBGPU: ClassVar["DeviceType"]

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name.lower())
        if not re.fullmatch(_TYPE_NAME, self.name):
            raise DeviceError(
                f"{self.name!r} cannot name a device type. "
                "Use a letter, then letters, digits or underscores."
            )

    def __str__(self) -> str:
        return self.name


DeviceType.CPU = DeviceType("cpu")
DeviceType.CUDA = DeviceType("cuda")
DeviceType.ROCM = DeviceType("rocm")
DeviceType.METAL = DeviceType("metal")
DeviceType.OPENCL = DeviceType("opencl")
DeviceType.WEBGPU = DeviceType("webgpu")


@dataclass(frozen=True)
class DeviceId:
    """A device's type and its number among those of that type, written as `cuda:1`."""

    type: DeviceType
    index: int = 0

    def __post_init__(self) -> None:
        if self.index < 0:
            raise DeviceError(f"There is no device {self}: indices start at 0.")

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    @classmethod
    def parse(cls, text: str) -> "DeviceId":
        """Read `"cuda:1"` in any case. A missing index means 0."""
        parts = re.fullmatch(f"({_TYPE_NAME})(?::([0-9]+))?", text.strip().lower())
        if parts is None:
            raise DeviceError(
                f"{text!r} is not a device name. Give a type and an optional index, "
                "such as 'cpu' or 'cuda:1'."
            )
        return cls(DeviceType(parts[1]), int(parts[2] or 0))


@dataclass(frozen=True)
class DeviceProperties:
    """What `tilework devices` shows of a device."""

    name: str
    memory_bytes: int
    compute_units: int
    features: tuple[str, ...] = ()
    # The types that it can store but not compute in.
    missing_dtypes: tuple[DType, ...] = ()


class ConstructionKey:
    """Leave to build a device. The registry hands one to a factory, and nothing else makes one."""

    def __init__(self) -> None:
        raise DeviceError("Only the registry makes construction keys. Call `get_device` instead.")


class ExecutionContext:
    """A device's stream: the work given to it runs in order."""

    def __init__(self, device: "Device") -> None:
        self.device = device

    @property
    def device_type(self) -> DeviceType:
        """The type of its device."""
        return self.device.id.type

    def synchronize(self) -> None:
        """Wait for all work given so far. A device that queues work overrides this."""


class Device(ABC):
    """Compiles kernels and runs Programs.

    The defaults describe a device that computes synchronously in the host's memory. Any other
    replaces `properties`, `context`, `pinned_memory` and `device_memory`.
    """

    def __init__(self, key: ConstructionKey, id: DeviceId) -> None:
        if not isinstance(key, ConstructionKey):
            raise DeviceError(f"Only the registry builds devices. Call `get_device('{id}')`.")
        self.id = id
        self.context = ExecutionContext(self)
        self.host_memory: MemoryResource = HostMemory()
        self.pinned_memory: MemoryResource = HostMemory(device_accessible=True)
        self.device_memory: MemoryResource = HostMemory(device_accessible=True)

    def __str__(self) -> str:
        return str(self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @cached_property
    def properties(self) -> DeviceProperties:
        """Its name, memory and features."""
        return DeviceProperties(str(self.id), usable_memory(), settings.threads())

    def claim_target(self, value: str, own: TileTarget, *more_values: str) -> TileTarget:
        """Register the device's own target. Gives the one that won, and sets `target_identity`."""
        registry = TileTargetRegistry.instance()
        registry.register_target(value, own)
        winner = registry.get(value) or own
        for other in more_values:
            registry.register_target(other, winner)
        # Nothing tells when another's target has been edited, so its code serves one process.
        self.target_identity = repr(own) if winner == own else os.urandom(16).hex()
        return winner

    @property
    def targets(self) -> TileTargetRegistry:
        """Where the owners of its schedules are. Another machine's device has that machine's."""
        return TileTargetRegistry.instance()

    @property
    @abstractmethod
    def target(self) -> TileTarget:
        """The tile target that kernels are scheduled and lowered for."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """All about the hardware and the code generator that shapes code, for cache keys."""

    @abstractmethod
    def emit(self, function: "Function") -> "Binary":
        """Compile one lowered kernel."""

    @abstractmethod
    def listings(self, function: "Function") -> dict[str, str]:
        """The kernel's text at each stage of `emit`, by the stage's name."""

    @abstractmethod
    def load(self, program: "Program", threads: int | None = None) -> "Executable":
        """Make a Program ready to run. `threads` bounds the host threads that it may use."""


class GraphDevice(Device):
    """Takes whole graphs and has them compiled elsewhere, as a remote device does."""

    @abstractmethod
    def compile(self, source: bytes) -> "Program":
        """What `compiler.compile_source` makes of this, with `source` in place of its code."""
