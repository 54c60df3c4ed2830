"""The CPU as a tile target: threads share out the grid, and each keeps its tiles to itself."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

from tilework import settings
from tilework.backends.cpu.instructions import DOT_INSTRUCTIONS
from tilework.backends.cpu.natives import NATIVES, Native
from tilework.lower.expressions import Expr
from tilework.tile import Blocking, DotInstruction, Schedule, VectorTarget
from tilework.tile.targets import ProductBlocking


def _task_count() -> int:
    """Tiles change no result, so one Program serves any number of threads.

    Code for a named instruction set is built for other machines, whose cores are not known.
    """
    return 8 if settings.instruction_sets() else max(os.cpu_count() or 1, 4)


@dataclass(frozen=True)
class CpuTarget(VectorTarget):
    # The schedule value that it owns.
    value: str
    features: tuple[str, ...]
    # How many a product is cut into, at least.
    tasks: int = field(default_factory=_task_count)

    @cached_property
    def blocking(self) -> Blocking:
        # A panel of weights stays in the first cache while the rows stream by from the second.
        # A staged factor stays in the second, and a few rows of the other one in the first.
        product = ProductBlocking(rows=1056, columns=256, depth_bytes=2048, tasks=self.tasks)
        return Blocking(
            Schedule(self.value), rows=96, columns=64, depth=256, elements=8192, product=product
        )

    @cached_property
    def dot_instructions(self) -> tuple[DotInstruction, ...]:
        return tuple(each for each in DOT_INSTRUCTIONS if each.requires.issubset(self.features))

    @cached_property
    def natives(self) -> Mapping[str, Callable[..., Expr | None]]:
        usable = [native for native in NATIVES if native.requires in self.features]
        return {
            native.replaces: partial(_first_to_accept, usable, native.replaces) for native in usable
        }


def _first_to_accept(natives: list[Native], name: str, *operands: Expr) -> Expr | None:
    results = (native.emit(*operands) for native in natives if native.replaces == name)
    return next((result for result in results if result is not None), None)
