"""The tile target registry, and the lowering that its answers decide."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest

import tilework as tw
from tilework.compiler import Compilation, Context
from tilework.lower import loops, schedule
from tilework.ops.library.matmul import linear, matmul
from tilework.tile import (
    AxisSchedule,
    Buffer,
    GpuTarget,
    ImplementationType,
    Level,
    Schedule,
    Space,
    Storage,
    TileTargetRegistry,
)

GRID = Schedule("GPU")
GROUP = Schedule("GPU_Offload", level=Level.GROUP, size=256)


@dataclass(frozen=True)
class GpuLike(GpuTarget):
    value: str = "GPU"
    scratchpad_bytes: int = 48 << 10
    compute_units: int = 8
    threads: int = 256
    cooperates: bool = True

    def supports_cooperative_staging(self, schedule):
        return self.cooperates and super().supports_cooperative_staging(schedule)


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
    assert registry.classify(GROUP) == AxisSchedule(Level.GROUP, Space.SHARED, True, 0, 256, True)
    warp, sequential = replace(GROUP, level=Level.SUBGROUP), replace(GROUP, parallel=False)
    schedules = [GROUP, replace(GROUP, value="GPU"), GRID, warp, sequential]
    levels = [Level.GROUP, Level.GROUP, Level.DEVICE, Level.SUBGROUP, None]
    assert [registry.classify_level(each) for each in schedules] == levels
    assert [each for each in schedules if registry.drives_cooperative_copy(each)] == [GROUP]


def test_a_schedule_without_an_owner_gets_the_neutral_answers():
    registry = TileTargetRegistry()
    assert registry.get(GROUP.value) is None
    assert registry.implementation_type(GROUP.value) is ImplementationType.NONE
    assert registry.classify(GROUP) == AxisSchedule(
        Level.DEVICE, Space.GLOBAL, has_scratchpad=False
    )
    assert registry.classify(replace(GROUP, parallel=False)) is None
    assert registry.classify_level(GROUP) is None
    assert not registry.drives_cooperative_copy(GROUP)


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


def lowered(source, target, registry, rows=256):
    tall, square = ((rows, 256), tw.float32), ((256, 256), tw.float32)
    kernel = source.trace(Buffer(*tall, writable=True), Buffer(*tall), Buffer(*square))
    (function,) = (function for _, function in schedule(kernel, target.blocking, registry))
    return function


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
        (32 * (64 + 1), Storage.SCRATCHPAD),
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


def effects_in(body):
    named = (s for s in loops.walk(body) if isinstance(s, loops.Effect | loops.Copy))
    return [getattr(statement, "name", "copy") for statement in named]


def test_asynchronous_copies_run_ahead_of_the_loop_and_are_all_awaited():
    target = GpuLike(stages=3, scratchpad_bytes=100 << 10)
    function = lowered(linear, target, registry_of(target))
    (depth,) = (s for s in function.body if isinstance(s, loops.For) and s.schedule is None)
    request = ["copy", "copy", "commit_copies"]
    step = ["await_copies", "barrier", *request]
    assert effects_in(depth.body) == step
    assert effects_in(function.body) == ["barrier", *request, *request, *step, "await_copies"]


@pytest.mark.parametrize("has_exchange", [False, True])
def test_a_group_splits_the_depth_of_a_product_with_one_row(has_exchange):
    target = GpuLike(threads=128, has_exchange=has_exchange)
    function = lowered(linear, target, registry_of(target), rows=1)
    # Four columns have 32 threads each, and no factor is staged.
    assert effects_in(function.body).count("exchange") == 5 * has_exchange
    assert (
        sum(memory.nbytes for memory in function.allocations)
        == 4 * (4 + 128 * (not has_exchange)) + 4
    )


def test_exactly_one_schedule_serves_each_number_of_rows():
    target, rows = GpuLike(), tw.symbol("rows")
    tall, square = ((rows, 256), tw.float32), ((256, 256), tw.float32)
    kernel = linear.trace(Buffer(*tall, writable=True), Buffer(*tall), Buffer(*square))
    tilings = [tiling for tiling, _ in schedule(kernel, target.blocking, registry_of(target))]
    for count in range(9):
        serving = [t for t in tilings if tw.ir.evaluate(t.guard, {"rows": count}) >= 0]
        assert [tiling.splits_depth for tiling in serving] == [count <= 4]


def test_tiles_shrink_until_they_fit_the_scratchpad():
    target = GpuLike(scratchpad_bytes=4096)
    function = lowered(linear, target, registry_of(target))
    assert 0 < function.offsets(Storage.SCRATCHPAD, 1)[1] <= 4096
    cramped = GpuLike(scratchpad_bytes=1)
    with pytest.raises(tw.CompileError, match="bytes of shared memory"):
        lowered(linear, cramped, registry_of(cramped))


@pytest.mark.parametrize("kind", ["cpu", "no cooperative staging"])
def test_other_targets_get_no_shared_tiles_and_no_barriers(kind):
    target = tw.runtime.get_device("cpu").target if kind == "cpu" else GpuLike(cooperates=False)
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
