"""The threads that share a tile, as the target registry describes them."""

from dataclasses import dataclass
from typing import Self

from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.tile import Level, Schedule, TileTargetRegistry, Tiling, ir


@dataclass(frozen=True)
class Threads:
    count: int = 1
    schedule: Schedule | None = None
    needs_barriers: bool = False
    # How many neighbours can exchange registers without going through memory.
    subgroup: int = 1

    @classmethod
    def of(cls, tiling: Tiling, registry: TileTargetRegistry) -> Self:
        """One thread, unless the schedule's owner lets a group cooperate."""
        group = tiling.group and registry.classify(tiling.group)
        if not (group and tiling.group and registry.drives_cooperative_copy(tiling.group)):
            return cls()
        lanes = tiling.subgroup and registry.classify(tiling.subgroup)
        subgroup = lanes.size if lanes and lanes.level is Level.SUBGROUP else 1
        return cls(group.size or 1, tiling.group, group.needs_barrier, subgroup or 1)

    @property
    def index(self) -> Expr:
        return ex.lift(0) if self.count == 1 else ex.operation("thread_index", ir.INDEX)
