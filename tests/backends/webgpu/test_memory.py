from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
from conformance import run

import tilework as tw
from tilework.errors import OutOfMemoryError

SIZE = 10_001
# Offsets and lengths: inside a word, across words, across chunks, and up to the end.
RANGES = [(0, 1), (1, 2), (3, 6), (8, 4099), (4095, 2), (4092, 4200), (4097, 4096), (9998, 3)]


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, np.uint8)


def test_any_range_is_written_and_read_and_its_neighbours_are_kept(chunked):
    expected = random_bytes(SIZE)
    buffer = chunked.device_memory.wrap(expected)
    for seed, (offset, nbytes) in enumerate(RANGES, 1):
        expected[offset : offset + nbytes] = data = random_bytes(nbytes, seed)
        buffer.write(data, offset)
        np.testing.assert_array_equal(buffer.view(offset, nbytes).read(), data)
        np.testing.assert_array_equal(buffer.read(), expected)


@pytest.mark.parametrize("is_within", [False, True])
@pytest.mark.parametrize("to", [0, 1, 2052])
def test_any_range_is_copied(chunked, to, is_within):
    data, expected = random_bytes(SIZE), random_bytes(SIZE, 1)
    target = chunked.device_memory.wrap(expected)
    source, data = (target, expected) if is_within else (chunked.device_memory.wrap(data), data)
    for offset, nbytes in RANGES:
        target.view(to, nbytes).copy_from(source.view(offset, nbytes))
        expected[to : to + nbytes] = data[offset : offset + nbytes].copy()
        np.testing.assert_array_equal(target.read(), expected)


def test_threads_that_write_bytes_of_one_word_lose_none(gpu):
    buffer = gpu.device_memory.wrap(np.zeros(64, np.uint8))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: buffer.write(np.array([n], np.uint8), n), range(64)))
    assert buffer.read().tolist() == list(range(64))


def test_running_out_of_memory_leaves_the_device_usable(gpu):
    with pytest.raises(OutOfMemoryError):
        gpu.device_memory.allocate(1 << 50)
    assert run(gpu, tw.negative, np.arange(3)).tolist() == [0, -1, -2]


def test_a_refusal_by_the_driver_is_running_out_of_memory(gpu, monkeypatch):
    import wgpu

    refuse = Mock(side_effect=wgpu.GPUOutOfMemoryError("Not enough memory left."))
    monkeypatch.setattr(wgpu.backends.wgpu_native.GPUDevice, "create_buffer", refuse)
    gpu.device_memory.trim()
    with pytest.raises(OutOfMemoryError):
        gpu.device_memory.allocate(5 << 20)
