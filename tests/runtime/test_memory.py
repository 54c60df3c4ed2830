import mmap
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tilework.dtypes import DType
from tilework.errors import ArgumentError, DTypeError, IndexOutOfRangeError, OutOfMemoryError
from tilework.runtime import HostMemory, MemoryUsage, usable_memory

MIB = 1 << 20


@pytest.fixture
def memory():
    return HostMemory(capacity=1024 * MIB)


@pytest.mark.parametrize("nbytes", [0, 1, 63, 4097, MIB + 1, 9 * MIB + 7])
def test_buffers_are_aligned_and_hold_what_is_written(memory, nbytes):
    data = np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)
    buffer = memory.allocate(nbytes)
    buffer.write(data)
    assert buffer.nbytes == nbytes
    assert buffer.address % (2 * MIB if nbytes >= 8 * MIB else 64) == 0
    assert np.array_equal(buffer.read(), data)


def test_views_share_memory_and_reads_do_not(memory):
    buffer, other = memory.allocate(8), memory.allocate(8)
    buffer.write(np.zeros(8, np.uint8))
    before = buffer.read()
    buffer.view(2, 4).write(np.array([1, 2], np.uint8), offset=1)
    other.copy_from(buffer)
    assert buffer.view(2, 4).address == buffer.address + 2
    assert other.read(6).tolist() == [0, 0, 0, 1, 2, 0]
    assert not before.any()


@pytest.mark.parametrize(
    "access",
    [
        lambda buffer: buffer.read(9),
        lambda buffer: buffer.view(-1, 2),
        lambda buffer: buffer.view(4, -1),
        lambda buffer: buffer.view(4, 5),
        lambda buffer: buffer.write(np.zeros(2, np.uint8), offset=7),
        lambda buffer: buffer.view(0, 4).copy_from(buffer),
    ],
)
def test_an_access_outside_a_buffer_is_an_error(memory, access):
    with pytest.raises(IndexOutOfRangeError):
        access(memory.allocate(8))


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_plain_host_memory_refuses_only_device_only_types(memory, dtype):
    HostMemory(device_accessible=True).allocate(8, dtype)
    if dtype.is_host_compatible:
        memory.allocate(8, dtype)
    else:
        with pytest.raises(DTypeError, match=str(dtype)):
            memory.allocate(8, dtype)


def test_a_large_buffer_is_reused_but_not_while_an_array_refers_to_it(memory):
    buffer = memory.allocate(MIB)
    address, survivor = buffer.address, buffer.view(64, 64).array.view(np.float32)[1:]
    del buffer
    other = memory.allocate(MIB)
    assert other.address != address
    del survivor
    assert memory.allocate(MIB - 100).address == address


def test_usage_follows_allocation_release_and_trimming(memory):
    buffers = [memory.allocate(100), memory.allocate(MIB)]
    assert memory.usage == MemoryUsage(MIB + 100, MIB + 100, pooled_bytes=0, allocations=2)
    buffers.clear()
    assert memory.usage == MemoryUsage(0, MIB + 100, pooled_bytes=MIB + 256, allocations=2)
    memory.trim()
    assert memory.usage.pooled_bytes == 0


def test_the_pool_is_bounded(memory):
    for size in range(1, 100):
        memory.allocate(size * MIB)
        assert memory.usage.pooled_bytes <= memory.capacity // 16


@pytest.mark.parametrize("capacity", [MIB, 1 << 62], ids=["over the limit", "refused by the OS"])
def test_running_out_of_memory_is_an_error_that_leaves_the_resource_usable(capacity):
    memory = HostMemory(capacity=capacity)
    memory.allocate(MIB)
    with pytest.raises(OutOfMemoryError, match="Cannot allocate"):
        memory.allocate(1 << 60)
    assert memory.usage.used_bytes == 0
    assert memory.allocate(MIB).nbytes == MIB


def test_wrapping_copies_nothing_and_respects_read_only_memory(memory):
    data = np.frombuffer(b"weights", np.uint8)
    buffer = memory.wrap(data)
    assert buffer.address == data.ctypes.data
    with pytest.raises(ArgumentError, match="read-only"):
        buffer.write(data)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_untouched_pages_cost_nothing(memory):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    buffer = memory.allocate(512 * MIB)
    buffer.array[0] = 1
    assert resident() - before < 16 * MIB


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_writes_to_its_own_copy(memory):
    buffer = memory.allocate(MIB)
    buffer.array[0] = 1
    if (child := os.fork()) == 0:
        buffer.array[0] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert buffer.array[0] == 1


@pytest.mark.parametrize(
    ("groups", "limits"),
    [
        ("0::/", {"memory.max": "4096"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096", "memory.max": "8192"}),
        ("5:cpu:/\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["v2", "v2, set further up", "v1"],
)
def test_usable_memory_respects_the_containers_limit(tmp_path, groups, limits):
    assert usable_memory(tmp_path) > 8192
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_memory(tmp_path) == 4096
