"""The tile target of a processor whose threads each keep their tiles to themselves."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tilework.tile.targets import (
    AxisSchedule,
    DotInstruction,
    ImplementationType,
    Level,
    Schedule,
    Space,
    Storage,
)


class VectorTarget(ABC):
    """A back end adds its `blocking`, `dot_instructions` and `natives`."""

    implementation_type = ImplementationType.VECTOR
    matrix_instructions = ()

    @property
    @abstractmethod
    def dot_instructions(self) -> Sequence[DotInstruction]:
        """Best first. The first is for FP32."""

    @property
    def lane_width(self) -> int:
        """The 32-bit lanes of a vector."""
        return self.dot_instructions[0].lanes

    def classify(self, schedule: Schedule) -> AxisSchedule | None:
        """Threads share out a parallel loop, and have no scratchpad in common."""
        threads = AxisSchedule(Level.DEVICE, Space.GLOBAL, has_scratchpad=False)
        return threads if schedule.parallel else None

    def space(self, level: Level) -> Space:
        """Below the device, a tile is one thread's."""
        return Space.GLOBAL if level is Level.DEVICE else Space.REGISTER

    def storage(self, space: Space) -> Storage:
        """A thread's tiles are in its scratch."""
        return Storage.HEAP if space is Space.GLOBAL else Storage.SCRATCH

    def supports_cooperative_staging(self, schedule: Schedule) -> bool:
        """Threads never split a copy."""
        return False
