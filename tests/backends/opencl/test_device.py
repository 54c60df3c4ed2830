import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from conformance import assert_close, assert_same, normal, run
from conformance.devices import simulated

import tilework as tw
from tilework.runtime import DeviceId, DeviceRegistry, DeviceType

ADD = "import tilework as tw; print((tw.ones(3, device='opencl') + 1).tolist())"


@pytest.fixture
def opencl():
    return simulated("opencl")


@pytest.fixture
def backend(opencl):
    from tilework.backends.opencl import device

    return device


@pytest.fixture
def reopen(opencl, backend):
    """Opens the device afresh. Each index has a tile target of its own."""

    def reopen(index=0):
        id, registry = DeviceId(DeviceType.OPENCL, index), DeviceRegistry()
        registry.register_device(id, lambda key: backend.OpenClDevice(key, id, opencl._device))
        return registry.get_device(id)

    return reopen


@pytest.fixture
def small_memory(opencl):
    """The device's memory, as if it had 1 MB and took 300 kB in one buffer."""
    memory = type(opencl.device_memory)(opencl._queue, opencl.pinned_memory)
    memory.capacity, memory._largest = 1_000_000, 300_000
    return memory


def python(code, **settings):
    command, environment = [sys.executable, "-c", code], os.environ | settings
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def failing_with(status):
    import pyopencl as cl

    kind = cl.MemoryError if status == "MEM_OBJECT_ALLOCATION_FAILURE" else cl.RuntimeError

    def fail(*arguments):
        raise kind(cl._cl._ErrorRecord("clEnqueue", getattr(cl.status_code, status), ""))

    return fail


def test_threads_without_a_result_do_not_decide_for_the_others(opencl):
    x, weight = normal(42, 37), normal(2, 37, seed=1)
    assert_close(run(opencl, tw.nn.linear, x, weight), x.astype(np.float64) @ weight.T)


def test_without_pyopencl_the_error_says_what_to_install():
    errors = python(f"import sys; sys.modules['pyopencl'] = None; {ADD}").stderr
    assert 'pip install ".[opencl]"' in errors.splitlines()[-1]


def test_without_a_driver_the_error_says_what_to_install(opencl, tmp_path):
    errors = python(ADD, OCL_ICD_VENDORS=str(tmp_path)).stderr
    assert "pocl-opencl-icd" in errors.splitlines()[-1]


def test_a_second_process_loads_binaries_and_builds_no_source(opencl, tmp_path):
    assert python(ADD, TILEWORK_CACHE=str(tmp_path)).stdout == "[2.0, 2.0, 2.0]\n"
    no_sources = (
        "import pyopencl as cl; from_binaries = cl.Program; "
        "cl.Program = lambda context, devices, binaries: from_binaries(context, devices, binaries)"
    )
    no_sources = f"import tilework.backends.opencl.device; {no_sources}"
    assert python(f"{no_sources}; {ADD}", TILEWORK_CACHE=str(tmp_path)).returncode == 0


def test_features_are_read_from_what_the_driver_reports(backend):
    reported = SimpleNamespace(extensions="", profile="EMBEDDED_PROFILE", single_fp_config=0)
    assert backend.features_of(reported) == ()
    reported.extensions, reported.single_fp_config = "cl_khr_fp64 cles_khr_int64", 1 | 1 << 7
    assert backend.features_of(reported) == ("fp64", "int64", "subnormals", "exact_division")


def test_without_fp64_maths_still_works_and_fp64_is_refused(backend, reopen, monkeypatch):
    monkeypatch.setattr(backend, "features_of", lambda device: ("int64",))
    narrow, x = reopen(64), np.abs(normal(100)) + 0.5
    assert narrow.properties.features == ("int64",)
    results = run(narrow, lambda x: (tw.sin(x), tw.cos(x), tw.pow(x, x)), x)
    for y, expected in zip(results, (np.sin(x), np.cos(x), x**x), strict=True):
        assert_close(y, expected)
    with pytest.raises(tw.UnsupportedError, match="cannot compute in FP64"):
        run(narrow, tw.sqrt, x.astype(np.float64))


def test_a_device_without_int64_is_refused(backend, reopen, monkeypatch):
    monkeypatch.setattr(backend, "features_of", lambda device: ())
    with pytest.raises(tw.DeviceError, match="cannot compute in INT64"):
        reopen()


def test_a_rejected_kernel_is_reported_with_the_compilers_words(reopen):
    broken = reopen()
    broken.dialect, broken.identity = replace(broken.dialect, prelude="nonsense x;"), "broken"
    with pytest.raises(tw.DeviceError, match=r"(?s)failed to compile.*nonsense"):
        run(broken, tw.exp, normal(3))


def test_a_failed_launch_is_a_device_error(opencl, monkeypatch):
    monkeypatch.setattr("pyopencl.enqueue_nd_range_kernel", failing_with("OUT_OF_RESOURCES"))
    with pytest.raises(tw.DeviceError, match=r"launch a kernel.*OUT_OF_RESOURCES"):
        run(opencl, tw.exp, normal(3))


def test_transfers_go_through_pinned_memory_in_parts(reopen):
    opencl, data = reopen(), np.random.default_rng(0).integers(0, 256, 9_000_001, np.uint8)
    buffer, copy = (opencl.device_memory.allocate(data.nbytes + extra) for extra in (7, 0))
    buffer.write(data, offset=7)
    copy.copy_from(buffer.view(7, data.nbytes))
    opencl.context.synchronize()
    assert_same(copy.read(), data)
    assert 0 < opencl.pinned_memory.usage.peak_bytes < data.nbytes / 2
    assert opencl.pinned_memory.allocate(100).address % 64 == 0


def test_a_full_device_is_an_error_and_can_be_used_again(small_memory):
    held = [small_memory.allocate(250_000) for _ in range(3)]
    with pytest.raises(tw.OutOfMemoryError):
        small_memory.allocate(290_000)
    held.pop()
    assert small_memory.allocate(290_000).nbytes == 290_000


def test_the_largest_buffer_can_be_had_and_no_larger(small_memory):
    assert small_memory.allocate(300_000).block.buffer.size == 300_000
    with pytest.raises(tw.OutOfMemoryError, match="in one buffer"):
        small_memory.allocate(300_001)


@pytest.mark.parametrize("status", ["MEM_OBJECT_ALLOCATION_FAILURE", "OUT_OF_RESOURCES"])
def test_a_lazy_driver_runs_out_when_memory_is_asked_for(small_memory, monkeypatch, status):
    monkeypatch.setattr("pyopencl.enqueue_fill_buffer", failing_with(status))
    with pytest.raises(tw.OutOfMemoryError, match="Cannot allocate"):
        small_memory.allocate(1000)


def test_an_idle_program_holds_no_tensors_memory(reopen):
    opencl = reopen()
    allocate, blocks = opencl.device_memory.allocate, []

    def noting(nbytes, dtype=None):
        buffer = allocate(nbytes, dtype)
        blocks.extend([weakref.ref(buffer.block)] * (nbytes > 8))
        return buffer

    opencl.device_memory.allocate, exp = noting, tw.jit(tw.exp)
    exp(tw.asarray(normal(1000), device=opencl)).numpy()
    gc.collect()
    opencl.device_memory.trim()
    assert [block() for block in blocks] == [None, None]


def test_threads_run_one_program_on_their_own_arguments(opencl):
    scaled = tw.jit(lambda x: tw.flip(x) * 2)

    def work(seed):
        x = normal(500, seed=seed)
        assert_same(scaled(tw.asarray(x, device=opencl)).numpy(), x[::-1] * 2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(200)))


FORKED = """
import os, signal, numpy as np, tilework as tw
gpu, data = tw.runtime.get_device("opencl"), np.zeros(8, np.uint8)
x, y = gpu.device_memory.wrap(data), gpu.device_memory.wrap(data)
if os.fork() == 0:
    signal.alarm(10)
    for use in (
        x.read,
        lambda: x.write(data),
        lambda: x.copy_from(y),
        lambda: gpu.device_memory.allocate(8),
        gpu.context.synchronize,
    ):
        try:
            use()
        except tw.DeviceError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
"""


def test_memory_is_refused_after_a_fork_instead_of_hanging(opencl):
    assert python(FORKED).stdout.count("opened before `fork`") == 5
