"""The host's side of the back end, against a mock of the driver. NVRTC is the real one."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from backends.cuda.gpus import A100, H100, require_nvrtc
from backends.mock_driver import ILLEGAL_ADDRESS, Handle, MockDriver, Result, prototype
from conformance import assert_close, assert_same, normal, run

import tilework as tw
from tilework.backends.cuda import nvrtc
from tilework.backends.cuda.device import CudaDevice, discover
from tilework.backends.cuda.driver import NAMES
from tilework.compiler import entry
from tilework.dtypes import DType
from tilework.runtime import DeviceRegistry
from tilework.tile import TileTargetRegistry

Number = POINTER(c_int)
_QUERIES = {
    "initialize": "cuInit",
    "get_version": "cuDriverGetVersion",
    "describe": "cuGetErrorString",
    "count_devices": "cuDeviceGetCount",
    "get_device": "cuDeviceGet",
    "get_attribute": "cuDeviceGetAttribute",
    "get_name": "cuDeviceGetName",
    "get_memory": "cuDeviceTotalMem_v2",
    "get_context": "cuDevicePrimaryCtxRetain",
    "push": "cuCtxPushCurrent_v2",
    "pop": "cuCtxPopCurrent_v2",
}


class MockCuda(MockDriver):
    """The meaning of each constant comes from NVIDIA's own bindings."""

    def __init__(self):
        from cuda.bindings import driver

        super().__init__(NAMES | _QUERIES | {"set_attribute": "cuFuncSetAttribute"})
        self.api, self.gpus, self.status = driver, [H100], driver.CUresult.CUDA_SUCCESS
        self.version, self._thread, self._texts = 1000 * nvrtc.version()[0], threading.local(), {}

    @property
    def contexts(self):
        return vars(self._thread).setdefault("contexts", [])

    def check_context(self, call):
        assert call in _QUERIES or self.contexts

    @prototype(ctypes.c_uint)
    def initialize(self, flags):
        return int(self.status)

    @prototype(Number)
    def get_version(self, result):
        result[0] = self.version

    @prototype(c_int, POINTER(c_char_p))
    def describe(self, status, result):
        result[0] = self._texts.setdefault(status, self.api.CUresult(status).name.encode())

    @prototype(Number)
    def count_devices(self, result):
        result[0] = len(self.gpus)

    @prototype(Number, c_int)
    def get_device(self, result, index):
        result[0] = 100 + index

    @prototype(Number, c_int, c_int)
    def get_attribute(self, result, attribute, device):
        gpu = self.gpus[device - 100]
        result[0] = {
            "COMPUTE_CAPABILITY_MAJOR": gpu.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": gpu.capability % 10,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.scratchpad_bytes,
            "MULTIPROCESSOR_COUNT": gpu.compute_units,
        }[self.api.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @prototype(c_void_p, c_int, c_int)
    def get_name(self, result, length, device):
        ctypes.memmove(result, b"Mock GPU\0", 9)

    @prototype(POINTER(c_size_t), c_int)
    def get_memory(self, result, device):
        result[0] = 80 << 30

    @prototype(Result, c_int)
    def get_context(self, result, device):
        result[0] = device << 32

    @prototype(Handle)
    def push(self, context):
        self.contexts.append(self.gpus[(context >> 32) - 100])

    @prototype(Result)
    def pop(self, result):
        self.contexts.pop()

    @prototype(Handle, c_int, c_int)
    def set_attribute(self, function, attribute, value):
        name = self.api.CUfunction_attribute(attribute).name
        assert name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        assert value <= self.contexts[-1].scratchpad_bytes
        self.get(function, "function").allowed_bytes = value


def replace_library(monkeypatch, load):
    real = ctypes.CDLL

    def open_library(name, *rest, **options):
        return load() if name == "libcuda.so.1" else real(name, *rest, **options)

    monkeypatch.setattr(ctypes, "CDLL", open_library)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    require_nvrtc()
    mock, emit = MockCuda(), CudaDevice.emit

    def noting_emit(device, function):
        binary = emit(device, function)
        mock.functions[binary.code] = function
        return binary

    replace_library(monkeypatch, lambda: mock.library)
    monkeypatch.setattr(CudaDevice, "emit", noting_emit)
    # The mock learns of a kernel as it is emitted, so no cache may hold one.
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setattr(entry, "_recent", type(entry._recent)())
    # A real GPU in this process keeps its own target.
    monkeypatch.setattr(TileTargetRegistry, "_instance", TileTargetRegistry())
    yield mock
    assert mock.mistakes == []
    assert mock.contexts == []


@pytest.fixture
def registry():
    registry = DeviceRegistry()
    registry.register_backend("cuda", ["cuda"], partial(discover, registry))
    return registry


@pytest.fixture
def gpu(driver, registry):
    return registry.get_device("cuda")


def test_without_a_driver_the_reason_says_what_to_install(monkeypatch, registry):
    def fail():
        raise OSError("No such file")

    replace_library(monkeypatch, fail)
    with pytest.raises(tw.DeviceError, match=r"NVIDIA's driver.*\.\[cuda\]"):
        registry.get_device("cuda")


def test_without_the_extra_the_reason_says_what_to_install(monkeypatch, driver, registry):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    nvrtc._library.cache_clear()
    assert 'pip install ".[cuda]"' in registry.list_absent_backends()["cuda"]


def test_a_driver_that_finds_no_gpu_is_quoted(driver, registry):
    driver.status = driver.api.CUresult.CUDA_ERROR_NO_DEVICE
    assert "CUDA_ERROR_NO_DEVICE" in registry.list_absent_backends()["cuda"]


def test_a_driver_older_than_the_compiler_is_refused(driver, registry):
    driver.version -= 920
    assert "Update the driver" in registry.list_absent_backends()["cuda"]


def test_a_gpu_older_than_the_compiler_is_refused(driver, registry):
    driver.gpus = [replace(A100, capability=35)]
    with pytest.raises(tw.DeviceError, match="cannot compile for sm_35"):
        registry.get_device("cuda")


def test_using_the_cpu_loads_nothing_of_cuda():
    script = (
        "import sys, tilework as tw; (tw.ones(3) + 1).numpy(); "
        "print([x for x in sys.modules if x == 'cuda' or x.startswith('tilework.backends.cuda.')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_only_like_gpus_share_a_target(driver, registry):
    driver.gpus = [H100, A100, H100, A100]
    devices = [registry.get_device(id) for id in registry.list_device_ids()]
    assert [each.target.value for each in devices] == ["CUDA", "CUDA_1"] * 2
    assert TileTargetRegistry.instance().get("CUDA_Offload") is devices[0].target
    assert devices[0].identity == devices[2].identity != devices[1].identity
    assert devices[0].properties.features == ("sm_90a", "cp.async", "mma", "wgmma")
    assert devices[1].properties == tw.runtime.DeviceProperties(
        "Mock GPU", 80 << 30, 108, ("sm_80", "cp.async", "mma")
    )


@pytest.mark.parametrize("nbytes", [0, 1, (12 << 20) + 5])
def test_bytes_survive_the_way_to_the_device_and_back(gpu, nbytes):
    data = np.random.default_rng(0).integers(256, size=nbytes, dtype=np.uint8)
    first, second = (gpu.device_memory.allocate(nbytes + 64) for _ in range(2))
    first.write(data, 64)
    second.view(32, nbytes).copy_from(first.view(64, nbytes))
    assert_same(second.view(32, nbytes).read(), data)


def test_an_interrupted_download_cannot_land_in_a_later_upload(gpu, monkeypatch):
    first, second = (gpu.device_memory.wrap(np.full(64, x, np.uint8)) for x in (1, 2))

    def interrupt(*arguments, queue=gpu.context.queue):
        queue(*arguments)
        if arguments[0] == "download":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(gpu.context, "queue", interrupt)
        first.read()
    second.write(np.full(64, 3, np.uint8))
    assert set(second.read()) == {3}


def test_a_child_cannot_open_a_gpu_that_its_parent_listed(driver, registry, monkeypatch):
    assert "cuda" not in registry.list_absent_backends()
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(tw.DeviceError, match="before `fork`"):
        registry.get_device("cuda")


def test_pinned_memory_lasts_as_long_as_any_view_of_it(driver, gpu):
    view = gpu.pinned_memory.allocate(1000, DType.BF16).array[10:]
    gpu.pinned_memory.trim()
    assert list(driver.pinned) == [view.ctypes.data - 10]
    del view
    gpu.pinned_memory.trim()
    assert not driver.pinned


def test_freed_memory_is_pooled_until_it_is_trimmed(driver, gpu):
    for _ in range(3):
        gpu.device_memory.allocate(1000)
    assert driver.calls.count("allocate") == len(driver.allocations) == 1
    gpu.device_memory.trim()
    assert not driver.allocations


def test_running_out_of_memory_leaves_the_device_usable(gpu):
    held = gpu.device_memory.allocate(40 << 20)
    with pytest.raises(tw.OutOfMemoryError, match="Cannot allocate 31 MB"):
        gpu.device_memory.allocate(30 << 20)
    del held
    # This fits only once the pool has given that block back.
    gpu.device_memory.allocate(30 << 20)
    assert_same(run(gpu, lambda x: x + x, np.float32([1, 2])), np.float32([2, 4]))


def test_a_launch_passes_buffers_scalars_sizes_and_shared_memory(driver, gpu):
    x, weight = normal(70, 64, dtype=DType.BF16), normal(64, 64, seed=1, dtype=DType.BF16)

    def scaled(x, weight):
        return tw.nn.linear(x, weight, dtype=DType.FP32) * 0.75

    y = run(gpu, scaled, x, weight, variant="matrix", symbolic={0: {0: "rows"}})
    assert_close(y, x.astype(float) @ weight.astype(float).T * 0.75)
    (launch,) = driver.launches
    assert launch.grid == (2, 1, 1)
    assert launch.shared_bytes == launch.kernel.allowed_bytes > 0
    assert any(launch.kernel.name + b"\0" in code for code in driver.functions)


def test_a_kernel_may_have_more_than_48_kib_of_shared_memory(driver, gpu):
    q = normal(8, 128)
    run(gpu, tw.nn.attention, q, *[normal(64, 128)] * 2)
    assert 48 << 10 < driver.launches[-1].shared_bytes == driver.launches[-1].kernel.allowed_bytes


class TwoKernels:
    """A loaded Program for x - max(x), the sums of whose columns it gives."""

    def __init__(self, gpu):
        function = tw.jit(lambda x: tw.sum(x - tw.max(x), axis=0))
        function(tw.asarray(normal(4, 8), device=gpu))
        (compiled,) = function.compiled.values()
        assert len(compiled.program.launches) > 1
        self.executable = gpu.load(compiled.program)
        self.x, self.y = (gpu.device_memory.allocate(n) for n in (128, 32))
        self.executable.bind(0, self.x)
        self.executable.bind(1, self.y)

    def check(self, seed):
        x = normal(4, 8, seed=seed)
        self.x.write(x)
        self.executable.run({})
        assert_close(self.y.read().view(np.float32), (x.astype(float) - x.max()).sum(0))


def test_a_program_that_repeats_is_replayed_as_a_graph(driver, gpu):
    program = TwoKernels(gpu)
    program.check(0)
    assert "begin_capture" not in driver.calls
    program.check(1)
    driver.calls.clear()
    program.check(2)
    assert driver.calls.count("launch_instance") == 1
    assert "launch" not in driver.calls
    (instance,), (stream,) = driver.live("instance"), driver.live("stream")
    assert instance.mode == driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    assert stream.flags == driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING


def test_a_graph_serves_only_the_arguments_that_it_captured(driver, gpu):
    program = TwoKernels(gpu)
    for seed in range(2):
        program.check(seed)
    old, program.x = program.x, gpu.device_memory.allocate(128)
    program.executable.bind(0, program.x)
    driver.calls.clear()
    program.check(2)
    assert old.address != program.x.address
    assert "launch_instance" not in driver.calls


def test_a_program_gives_back_all_that_it_took(driver, gpu):
    program = TwoKernels(gpu)
    for seed in range(2):
        program.check(seed)
    del program
    gc.collect()
    gpu.device_memory.trim()
    assert driver.live("module") == driver.live("graph") == driver.live("instance") == []
    assert not driver.allocations


def test_threads_share_a_device(gpu):
    def repeat(program):
        for seed in range(4):
            program.check(seed)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(repeat, [TwoKernels(gpu) for _ in range(3)]))


def test_a_buffer_that_is_not_aligned_is_refused(gpu):
    program = TwoKernels(gpu)
    program.executable.bind(0, gpu.device_memory.allocate(256).view(4, 128))
    with pytest.raises(tw.ArgumentError, match="multiple of 16 bytes"):
        program.executable.run({})


def test_an_index_out_of_range_is_reported(gpu):
    with pytest.raises(tw.IndexOutOfRangeError):
        run(gpu, partial(tw.take, axis=0), normal(4), np.int32([4]))


def test_a_kernels_fault_is_a_device_error(driver, gpu):
    program, driver.failure = TwoKernels(gpu), ILLEGAL_ADDRESS
    with pytest.raises(tw.DeviceError, match=r"cuStreamSynchronize.*ILLEGAL_ADDRESS"):
        program.check(0)


def test_listings_give_the_source_and_the_ptx(driver, gpu):
    run(gpu, lambda x: x + x, normal(3))
    (function,) = driver.functions.values()
    listings = gpu.listings(function)
    assert "__global__" in listings["source"]
    assert ".target sm_90a" in listings["ptx"]
