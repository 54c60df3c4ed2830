"""The tile target that describes a GPU. A back end fills in its hardware's numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tilework.tile.targets import (
    AxisSchedule,
    Blocking,
    ImplementationType,
    Level,
    MatrixInstruction,
    Schedule,
    Space,
    Storage,
    TileTargetRegistry,
)


@dataclass(frozen=True)
class GpuTarget:
    """It owns two schedule values: `value` for the grid, and `offload` for a group's threads."""

    value: str
    scratchpad_bytes: int
    compute_units: int
    lane_width: int = 32
    threads: int = 128
    scratchpad_element_bytes: int = 1
    # Whether the threads of a subgroup can exchange registers.
    has_exchange: bool = False
    # Above 1 if copies to shared memory are asynchronous.
    stages: int = 1
    matrix_instructions: tuple[MatrixInstruction, ...] = field(default=(), repr=False)
    natives: Mapping[str, Callable[..., Any]] = field(default_factory=dict, repr=False)
    dot_instructions = ()

    @property
    def offload(self) -> str:
        """The schedule value of the loops within a group."""
        return f"{self.value}_Offload"

    def register(self, registry: TileTargetRegistry) -> None:
        """Make it the owner of both of its schedule values."""
        for value in (self.value, self.offload):
            registry.register_target(value, self)

    @property
    def implementation_type(self) -> ImplementationType:
        """MATRIX if it has matrix instructions, and otherwise THREAD."""
        return ImplementationType.MATRIX if self.matrix_instructions else ImplementationType.THREAD

    @property
    def blocking(self) -> Blocking:
        """Tiles that a group of `threads` shares."""
        lanes = Schedule(self.offload, level=Level.SUBGROUP, size=self.lane_width)
        return Blocking(
            Schedule(self.value),
            rows=64,
            columns=64,
            depth=32,
            elements=8 * self.threads,
            group=Schedule(self.offload, level=Level.GROUP, size=self.threads),
            subgroup=lanes if self.has_exchange else None,
            scratchpad_bytes=self.scratchpad_bytes,
            scratchpad_element_bytes=self.scratchpad_element_bytes,
            # Metal binds the fewest buffers, 31, and a few of those are spoken for.
            most_inputs=24,
            stages=self.stages,
            busy_groups=4 * self.compute_units,
        )

    def classify(self, schedule: Schedule) -> AxisSchedule | None:
        """The facts about a parallel loop, or None for a sequential one."""
        level, place = schedule.level, (schedule.spatial_axis, schedule.size)
        facts = AxisSchedule(level, self.space(level), True, *place, level is Level.GROUP)
        return facts if schedule.parallel else None

    def space(self, level: Level) -> Space:
        """Where a tile goes if threads cooperate on it at `level`."""
        return {Level.DEVICE: Space.GLOBAL, Level.GROUP: Space.SHARED}.get(level, Space.REGISTER)

    def storage(self, space: Space) -> Storage:
        """What holds a tile in this space."""
        on_chip = {Space.SHARED: Storage.SCRATCHPAD, Space.REGISTER: Storage.REGISTERS}
        return on_chip.get(space, Storage.HEAP)

    def supports_cooperative_staging(self, schedule: Schedule) -> bool:
        """Whether the schedule offloads, so that its threads can split a copy."""
        return schedule.value == self.offload
