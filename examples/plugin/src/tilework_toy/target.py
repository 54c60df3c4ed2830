"""A tile target: all that lowering knows about the toy device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilework.tile import Blocking, DotInstruction, Schedule, TileTarget, VectorTarget


@dataclass(frozen=True)
class ToyTarget(VectorTarget):
    """The host's instructions, with the tiles of a processor that has very small caches."""

    host: TileTarget

    value = "TOY"
    blocking = Blocking(Schedule(value), rows=24, columns=64, depth=64, elements=512)

    @property
    def dot_instructions(self) -> Sequence[DotInstruction]:
        return self.host.dot_instructions

    @property
    def natives(self) -> Mapping[str, Callable[..., Any]]:
        return self.host.natives
