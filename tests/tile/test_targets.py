"""The tile target registry, and the lowering that its answers decide."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

import tilework as tw
from tilework.compiler import Compilation, Context
from tilework.lower import loops, lower
from tilework.ops.library.matmul import linear, matmul
from tilework.tile import (
    AxisSchedule,
    Blocking,
    Buffer,
    ImplementationType,
    Level,
    Schedule,
    Space,
    Storage,
    TileTargetRegistry,
    choose_tiling,
)

GRID = Schedule("GPU")
ROWS, COLUMNS = (Schedule("GPU_Offload", True, Level.GROUP, axis, size=16) for axis in (1, 0))


@dataclass(frozen=True)
class GpuLike:
    """Groups of 16 x 16 threads that share a scratchpad."""

    stages: bool = True
    lane_width = 32
    implementation_type = ImplementationType.THREAD
    blocking = Blocking(GRID, rows=64, columns=64, depth=32, elements=1024, threads=(ROWS, COLUMNS))
    dot_instructions = ()

    @property
    def natives(self):
        return {}

    def classify(self, schedule):
        level, place = schedule.level, (schedule.spatial_axis, schedule.size)
        facts = AxisSchedule(level, self.space(level), True, *place, level is Level.GROUP)
        return facts if schedule.parallel else None

    def space(self, level):
        return {Level.DEVICE: Space.GLOBAL, Level.GROUP: Space.SHARED}.get(level, Space.REGISTER)

    def storage(self, space):
        on_chip = {Space.SHARED: Storage.SCRATCHPAD, Space.REGISTER: Storage.REGISTERS}
        return on_chip.get(space, Storage.HEAP)

    def supports_cooperative_staging(self, schedule):
        return self.stages and schedule.value == "GPU_Offload"


def registry_of(target, values=("GPU", "GPU_Offload")):
    registry = TileTargetRegistry()
    for value in values:
        registry.register_target(value, target)
    return registry


def test_an_owner_answers_for_its_schedules():
    target = GpuLike()
    registry = registry_of(target)
    assert registry.get("GPU") is registry.get("GPU_Offload") is target
    assert registry.implementation_type("GPU") is ImplementationType.THREAD
    assert registry.classify(ROWS) == AxisSchedule(Level.GROUP, Space.SHARED, True, 1, 16, True)
    warp, sequential = replace(ROWS, level=Level.SUBGROUP), replace(ROWS, parallel=False)
    schedules = [ROWS, replace(ROWS, value="GPU"), GRID, warp, sequential]
    levels = [Level.GROUP, Level.GROUP, Level.DEVICE, Level.SUBGROUP, None]
    assert [registry.classify_level(each) for each in schedules] == levels
    assert [each for each in schedules if registry.drives_cooperative_copy(each)] == [ROWS]


def test_a_schedule_without_an_owner_gets_the_neutral_answers():
    registry = TileTargetRegistry()
    assert registry.get(ROWS.value) is None
    assert registry.implementation_type(ROWS.value) is ImplementationType.NONE
    assert registry.classify(ROWS) == AxisSchedule(Level.DEVICE, Space.GLOBAL, has_scratchpad=False)
    assert registry.classify(replace(ROWS, parallel=False)) is None
    assert registry.classify_level(ROWS) is None
    assert not registry.drives_cooperative_copy(ROWS)


def test_cpu_threads_have_no_scratchpad():
    target, registry = tw.runtime.get_device("cpu").target, TileTargetRegistry.instance()
    threads = target.blocking.grid
    assert registry.get(threads.value) is target
    assert registry.classify(threads).level is Level.DEVICE
    assert registry.classify_level(threads) is None
    assert not registry.drives_cooperative_copy(replace(threads, level=Level.GROUP))


def test_the_first_registration_wins_however_many_threads_race():
    registry, start = TileTargetRegistry(), threading.Barrier(8)

    def register(target):
        start.wait()
        for value in map(str, range(500)):
            registry.register_target(value, target)
            yield id(registry.get(value))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(tuple, (register(GpuLike()) for _ in range(8))))) == 1


def lowered(source, target, registry):
    square = (256, 256), tw.float32
    kernel = source.trace(Buffer(*square, writable=True), Buffer(*square), Buffer(*square))
    return lower(kernel, choose_tiling(kernel, target.blocking), registry)


def is_barrier(statement):
    return isinstance(statement, loops.Effect) and statement.name == "barrier"


def stored_in(body):
    return [s.memory.storage for s in loops.walk(body) if isinstance(s, loops.Store)]


@pytest.mark.parametrize("source", [linear, matmul], ids=lambda source: source.name)
def test_a_group_stages_both_factors_together_and_accumulates_apart(source):
    function = lowered(source, GpuLike(), registry_of(GpuLike()))
    # Rows are padded by an element against bank conflicts, and a thread has 4 x 4 accumulators.
    assert sorted((memory.nbytes // 4, memory.storage) for memory in function.allocations) == [
        (4 * 4, Storage.REGISTERS),
        (32 * (64 + 1), Storage.SCRATCHPAD),
        (64 * (32 + 1), Storage.SCRATCHPAD),
    ]
    (depth,) = (s for s in function.body if isinstance(s, loops.For) and s.schedule is None)
    copies = [i for i, s in enumerate(depth.body) if Storage.SCRATCHPAD in stored_in([s])]
    assert len(copies) == 2
    for i in copies:
        before, copy, after = depth.body[i - 1 : i + 2]
        assert is_barrier(before) and is_barrier(after)
        assert (copy.schedule.level, copy.step) == (Level.GROUP, 16 * 16)
    # Every thread must reach a barrier, so none stands in a loop that threads share.
    barriers = sum(map(is_barrier, loops.walk(function.body)))
    assert barriers == sum(map(is_barrier, depth.body))


@pytest.mark.parametrize("kind", ["cpu", "no cooperative staging"])
def test_other_targets_get_no_shared_tiles_and_no_barriers(kind):
    target = tw.runtime.get_device("cpu").target if kind == "cpu" else GpuLike(stages=False)
    function = lowered(linear, target, registry_of(target, ("CPU", "GPU", "GPU_Offload")))
    assert Storage.SCRATCHPAD not in {memory.storage for memory in function.allocations}
    assert not any(map(is_barrier, loops.walk(function.body)))


def test_a_compilation_asks_the_registry_that_its_context_carries():
    device = tw.runtime.get_device("cpu")
    portable = replace(device.target, features=())
    graph = tw.trace(tw.nn.linear, *[tw.TensorSpec((64, 64), tw.float32)] * 2)

    def program(registry):
        return Compilation(graph, frozenset({1}), Context(device, targets=registry)).program()

    own = program(registry_of(portable, ["CPU"]))
    assert own.buffers[1].packing.panel == portable.dot_instructions[0].panel
    assert own != program(TileTargetRegistry.instance())
    with pytest.raises(tw.CompileError, match="No tile target owns 'CPU'"):
        program(TileTargetRegistry())
