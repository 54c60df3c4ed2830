"""Tile targets, and the registry through which lowering asks them."""

import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias

from tilework.dtypes import DType


class Level(enum.Enum):
    """Who runs the iterations of a parallel loop."""

    DEVICE = "a GPU's grid, or a CPU's threads"
    GROUP = "the threads of a block"
    SUBGROUP = "the lanes of a warp"


class Space(enum.Enum):
    """Who can see a tile."""

    GLOBAL = "global"
    SHARED = "shared"
    REGISTER = "register"


class Storage(enum.Enum):
    """What holds a tile."""

    HEAP = "heap"
    SCRATCH = "scratch"
    SCRATCHPAD = "scratchpad"
    REGISTERS = "registers"


class ImplementationType(enum.Enum):
    """Selects the emitter of copy and dot nodes."""

    NONE = "none"
    VECTOR = "vectors in one thread's registers"
    THREAD = "one element in each thread"
    MATRIX = "fragments in a matrix unit, for kernels that ask, and else one element in each thread"


@dataclass(frozen=True)
class Schedule:
    """How a loop runs. `value` names the target that owns it; the rest is for that target."""

    value: str
    parallel: bool = True
    level: Level = Level.DEVICE
    spatial_axis: int = 0
    size: int | None = None


@dataclass(frozen=True)
class AxisSchedule:
    """The facts about a parallel loop that decide who cooperates on a tile."""

    level: Level
    space: Space
    has_scratchpad: bool
    spatial_axis: int = 0
    size: int | None = None
    needs_barrier: bool = False


@dataclass(frozen=True)
class HalfSums:
    """A dot of bytes in two steps. Small products can be added up in 16 bits between them."""

    # Takes the 16-bit sums so far, if there are any, and the two factors.
    multiply: Callable[[Any, Any, Any], Any]
    # Takes the accumulators, such sums, and a number to multiply the sums by.
    widen: Callable[[Any, Any, int], Any]

    def __call__(self, total: Any, lhs: Any, rhs: Any) -> Any:
        return self.widen(total, self.multiply(None, lhs, rhs), 1)


@dataclass(frozen=True)
class DotInstruction:
    """Adds to each of `lanes` accumulators the product of two words of `depth` elements."""

    name: str
    lanes: int
    depth: int
    lhs: DType
    rhs: DType
    accumulator: DType
    # The rows, and the vectors in each, whose accumulators fit in the registers.
    block: tuple[int, int]
    # Takes the accumulators and the two factors, as loop IR vectors.
    emit: Callable[[Any, Any, Any], Any]
    requires: frozenset[str] = frozenset()
    # If not, its sums can overflow unless the left factor avoids the lowest value of its type.
    takes_any_value: bool = True

    @property
    def takes_half_range(self) -> bool:
        """Whether the left factor must even keep to half of its type's range."""
        return isinstance(self.emit, HalfSums)

    @property
    def panel(self) -> int:
        """The columns of a block of results, and so of a panel of packed weights."""
        return self.lanes * self.block[1]


# From a thread's number in its unit and an item's number in the thread, to the item's two indices.
# It uses only + * // and %, so that it works on numbers and on loop IR alike.
FragmentLayout: TypeAlias = Callable[[Any, Any], tuple[Any, Any]]


@dataclass(frozen=True)
class MatrixInstruction:
    """`threads` threads together add lhs[m, k] @ rhs[n, k].T to accumulators [m, n]."""

    name: str
    shape: tuple[int, int, int]
    threads: int
    operand: DType
    accumulator: DType
    result: FragmentLayout
    # `None` for both if it reads its factors from shared memory.
    lhs: FragmentLayout | None
    rhs: FragmentLayout | None


@dataclass(frozen=True)
class ProductBlocking:
    """The largest tile of a product whose factors one thread stages."""

    rows: int
    columns: int
    depth_bytes: int
    # Tiles shrink until there are this many, so that threads have something to share.
    tasks: int


@dataclass(frozen=True)
class Blocking:
    """How a target likes its work cut up."""

    grid: Schedule
    # Tile sizes for the axes of a dot.
    rows: int
    columns: int
    depth: int
    # The elements that one tile of any other kernel should come to.
    elements: int
    # The threads that share a tile, if several do, and those of them that can exchange registers.
    group: Schedule | None = None
    subgroup: Schedule | None = None
    scratchpad_bytes: int = 0
    # What the narrowest element takes there.
    scratchpad_element_bytes: int = 1
    # The most tensors and scalars that one kernel may read.
    most_inputs: int = sys.maxsize
    # How many tiles of a factor are in shared memory at once. Above 1, copies are asynchronous.
    stages: int = 1
    # How many groups it takes to keep the device busy.
    busy_groups: int = 0
    product: ProductBlocking | None = None


class TileTarget(Protocol):
    """All that lowering knows about a kind of hardware."""

    @property
    def lane_width(self) -> int:
        """The 32-bit lanes of a vector, or the threads of a subgroup."""

    @property
    def implementation_type(self) -> ImplementationType:
        """Which emitter its copies and dots take."""

    @property
    def blocking(self) -> Blocking:
        """How it likes its work cut up."""

    @property
    def dot_instructions(self) -> Sequence[DotInstruction]:
        """Best first."""

    @property
    def matrix_instructions(self) -> Sequence[MatrixInstruction]:
        """Best first."""

    @property
    def natives(self) -> Mapping[str, Callable[..., Any]]:
        """Instructions that replace the shared expansions of the same names."""

    def classify(self, schedule: Schedule) -> AxisSchedule | None:
        """`None` for a sequential loop."""

    def space(self, level: Level) -> Space:
        """Where a tile goes if threads cooperate on it at `level`."""

    def storage(self, space: Space) -> Storage:
        """What holds a tile in this space."""

    def supports_cooperative_staging(self, schedule: Schedule) -> bool:
        """Whether the schedule offloads, so that its threads can split a copy."""


class TileTargetRegistry:
    """Maps a schedule's value to the target that owns it. It is thread-safe."""

    _instance: ClassVar["TileTargetRegistry"]

    def __init__(self) -> None:
        self._targets: dict[str, TileTarget] = {}

    @classmethod
    def instance(cls) -> "TileTargetRegistry":
        """The registry of every compilation that does not carry its own."""
        return cls._instance

    def register_target(self, value: str, target: TileTarget) -> None:
        """The first registration of a value wins."""
        # This is atomic, and unlike a lock cannot be left held in a forked child.
        self._targets.setdefault(value, target)

    def get(self, value: str) -> TileTarget | None:
        """The target that owns a schedule value, if any does."""
        return self._targets.get(value)

    def implementation_type(self, value: str) -> ImplementationType:
        """That of the value's target, or NONE if it has no target."""
        target = self.get(value)
        return ImplementationType.NONE if target is None else target.implementation_type

    def classify(self, schedule: Schedule) -> AxisSchedule | None:
        """The facts about a parallel loop, or None for a sequential one."""
        target = self.get(schedule.value)
        if target is not None:
            return target.classify(schedule)
        neutral = AxisSchedule(Level.DEVICE, Space.GLOBAL, has_scratchpad=False)
        return neutral if schedule.parallel else None

    def classify_level(self, schedule: Schedule) -> Level | None:
        """The level at which a loop's threads share a scratchpad, if they do."""
        axis = self.classify(schedule)
        return axis.level if axis is not None and axis.has_scratchpad else None

    def drives_cooperative_copy(self, schedule: Schedule) -> bool:
        """Whether the loop's threads are a group that can split a copy."""
        target = self.get(schedule.value)
        return (
            target is not None
            and self.classify_level(schedule) is Level.GROUP
            and target.supports_cooperative_staging(schedule)
        )


TileTargetRegistry._instance = TileTargetRegistry()
