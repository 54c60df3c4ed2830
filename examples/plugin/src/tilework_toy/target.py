"""A tile target: all that lowering knows about the toy device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.tile import (
    AxisSchedule,
    Blocking,
    DotInstruction,
    ImplementationType,
    Level,
    Schedule,
    Space,
    Storage,
    TileTarget,
)


@dataclass(frozen=True)
class ToyTarget:
    """The host's instructions, with the tiles of a processor that has very small caches."""

    host: TileTarget

    value = "TOY"
    blocking = Blocking(Schedule(value), rows=24, columns=64, depth=64, elements=512)
    implementation_type = ImplementationType.VECTOR
    matrix_instructions = ()

    @property
    def lane_width(self) -> int:
        return self.host.lane_width

    @property
    def dot_instructions(self) -> Sequence[DotInstruction]:
        return self.host.dot_instructions

    @property
    def natives(self) -> Mapping[str, Callable[..., Any]]:
        return self.host.natives

    def classify(self, schedule: Schedule) -> AxisSchedule | None:
        grid = AxisSchedule(Level.DEVICE, Space.GLOBAL, has_scratchpad=False)
        return grid if schedule.parallel else None

    def space(self, level: Level) -> Space:
        return Space.GLOBAL if level is Level.DEVICE else Space.REGISTER

    def storage(self, space: Space) -> Storage:
        return Storage.HEAP if space is Space.GLOBAL else Storage.SCRATCH

    def supports_cooperative_staging(self, schedule: Schedule) -> bool:
        return False
