"""A device that runs each launch of a Program as a grid of groups, in order, on one queue."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tilework.backends.gpu.memory import DeviceBuffer, DeviceMemory
from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.ir import evaluate
from tilework.lower import Function
from tilework.runtime import Binary, ConstructionKey, Device, DeviceId, Executable, Launch, Program
from tilework.runtime.binding import BoundProgram
from tilework.tile import GpuTarget, TileTarget

# A kernel as its driver has loaded it.
Handle = TypeVar("Handle")

# Every API takes this many. A group goes on to further tasks if there are more.
_MOST_GROUPS = 65535
# A caller that still holds its last result makes the pool alternate between blocks.
_MOST_RECORDED = 4
_NO_FAULT = np.zeros(8, np.uint8)


@dataclass(frozen=True)
class Dispatch(Generic[Handle]):
    handle: Handle
    binary: Binary
    groups: int
    # The range flag and then the kernel's parameters: a buffer, or a scalar's 64 bits.
    arguments: Sequence[DeviceBuffer[Any] | int]


class GpuDevice(Device, Generic[Handle]):
    # A subclass sets it.
    device_memory: DeviceMemory[Any]

    def __init__(self, key: ConstructionKey, id: DeviceId, target: GpuTarget) -> None:
        super().__init__(key, id)
        self._target = self.claim_target(target.value, target, target.offload)

    @property
    def target(self) -> TileTarget:
        return self._target

    @abstractmethod
    def load_kernel(self, binary: Binary) -> Handle: ...

    @abstractmethod
    def record(self, dispatches: Sequence[Dispatch[Handle]]) -> Callable[[], None]:
        """What queues these, each after the last. It is called again while their arguments stay."""

    def load(self, program: Program, threads: int | None = None) -> Executable:
        return GpuExecutable(program, self)

    def binary(self, function: Function, code: bytes, scratchpad_bytes: int) -> Binary:
        tasks = _MOST_GROUPS if function.most_tasks is None else function.most_tasks
        return Binary(
            function.name, code, scratchpad_bytes, function.threads, tasks, function.guard
        )

    def require(
        self, needed: Collection[DType], lacking: Collection[DType], function: Function
    ) -> None:
        for dtype in set(needed) & set(lacking):
            raise UnsupportedError(
                f"{self} ({self.properties.name}) cannot compute in {dtype}, which "
                f"`{function.name}` needs. Use a narrower type, or another device."
            )

    def check_process(self) -> None:
        self.device_memory.check_process()


class GpuExecutable(BoundProgram):
    device: GpuDevice[Any]

    def __init__(self, program: Program, device: GpuDevice[Any]) -> None:
        device.check_process()
        super().__init__(program, device)
        self._handles = [device.load_kernel(binary) for binary in program.kernels]
        self._flag: Any = device.device_memory.wrap(_NO_FAULT)
        self._may_be_raised = False
        # By their slots, what repeats the last few runs.
        self._recorded: dict[bytes, Callable[[], None]] = {}

    def launch(self, sizes: Mapping[str, int]) -> bool:
        self.device.check_process()
        slots = self.slots.tobytes()
        replay = self._recorded.pop(slots, None) or self._record(self.program.launches, sizes)
        self._recorded = dict([*self._recorded.items(), (slots, replay)][-_MOST_RECORDED:])
        return self._finish(replay)

    def part(self, launches: range, sizes: Mapping[str, int]) -> Callable[[], bool]:
        self.device.check_process()
        replay = self._record([self.program.launches[index] for index in launches], sizes)
        return lambda: self._finish(replay)

    def _finish(self, replay: Callable[[], None]) -> bool:
        if self._may_be_raised:
            self._flag.write(_NO_FAULT)
        # It stays so if Ctrl-C comes before the flag is read. Reading waits for the queue.
        self._may_be_raised = True
        replay()
        self._may_be_raised = bool(self._flag.read().any())
        return self._may_be_raised

    def _record(self, launches: Sequence[Launch], sizes: Mapping[str, int]) -> Callable[[], None]:
        kernels = self.program.kernels
        groups = [
            min(evaluate(binary.tasks, sizes), _MOST_GROUPS) * (evaluate(binary.guard, sizes) >= 0)
            for binary in kernels
        ]
        arguments: list[Any] = [*self.buffers, *self.slots[len(self.buffers) :].tolist()]
        dispatches = [
            Dispatch(
                self._handles[launch.kernel],
                kernels[launch.kernel],
                groups[launch.kernel],
                [self._flag, *(arguments[slot] for slot in launch.slots)],
            )
            for launch in launches
            if groups[launch.kernel] > 0
        ]
        return self.device.record(dispatches)
