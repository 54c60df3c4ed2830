"""The host's side of the back end, against a mock of the runtime. hiprtc is the real one."""

import ctypes
import os
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from backends.mock_driver import ILLEGAL_ADDRESS, MockDriver, prototype
from backends.rocm.gpus import MI210, RX_7900
from conformance import assert_close, name_of, normal, run

import tilework as tw
from tilework import settings
from tilework.backends.rocm import driver
from tilework.backends.rocm.device import RocmDevice, discover
from tilework.compiler import entry
from tilework.lower import loops
from tilework.runtime import DeviceProperties, DeviceRegistry
from tilework.tile import TileTargetRegistry

Number = POINTER(c_int)
_QUERIES = {
    "count_devices": "hipGetDeviceCount",
    "get_version": "hipRuntimeGetVersion",
    "get_properties": "hipGetDevicePropertiesR0600",
    "get_device": "hipGetDevice",
    "set_device": "hipSetDevice",
}


class MockHip(MockDriver):
    """A thread has the device `chosen`, which is none of `gpus`, until it sets another."""

    def __init__(self):
        super().__init__(driver.NAMES | _QUERIES)
        self.gpus, self.chosen, self._thread = [MI210], 7, threading.local()
        self._text = ctypes.create_string_buffer(b"an illegal memory access was encountered")
        describe = CFUNCTYPE(c_void_p, c_int)(lambda status: ctypes.addressof(self._text))
        self.library.hipGetErrorString = describe

    @property
    def current(self):
        return getattr(self._thread, "device", self.chosen)

    def check_context(self, call):
        assert call in _QUERIES or self.current != self.chosen

    @prototype(Number)
    def count_devices(self, result):
        result[0] = len(self.gpus)
        return 0 if self.gpus else 100

    @prototype(Number)
    def get_version(self, result):
        result[0] = 60342134

    @prototype(c_void_p, c_int)
    def get_properties(self, result, index):
        """The size and the offsets are a C compiler's, for the declaration in hip_runtime_api.h."""
        gpu, fields = self.gpus[index], bytearray(b"\xff" * 1472)
        struct.pack_into("256s", fields, 0, b"Mock GPU")
        struct.pack_into("Q", fields, 288, 64 << 30)
        struct.pack_into("i", fields, 308, gpu.wavefront)
        struct.pack_into("i", fields, 388, gpu.compute_units)
        struct.pack_into("256s", fields, 1160, f"{gpu.name}:sramecc+:xnack-".encode())
        assert ctypes.sizeof(driver.Properties) == len(fields)
        ctypes.memmove(result, bytes(fields), len(fields))

    @prototype(Number)
    def get_device(self, result):
        result[0] = self.current

    @prototype(c_int)
    def set_device(self, index):
        self._thread.device = index


@pytest.fixture
def runtime(compiler, monkeypatch, tmp_path):
    mock, emit = MockHip(), RocmDevice.emit

    def noting_emit(device, function):
        binary = emit(device, function)
        mock.functions[binary.code] = function
        return binary

    monkeypatch.setattr(driver, "load_library", lambda name: mock.library)
    monkeypatch.setattr(RocmDevice, "emit", noting_emit)
    # The mock learns of a kernel as it is emitted, so no cache may hold one.
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setattr(entry, "_recent", type(entry._recent)())
    # A real GPU in this process keeps its own target.
    monkeypatch.setattr(TileTargetRegistry, "_instance", TileTargetRegistry())
    yield mock
    assert mock.mistakes == []
    assert mock.current == mock.chosen


@pytest.fixture
def registry():
    registry = DeviceRegistry()
    registry.register_backend("rocm", ["rocm"], partial(discover, registry))
    return registry


def test_the_real_runtime_has_every_function_and_says_if_it_has_no_gpu(compiler):
    script = f"""
from tilework.backends.rocm.driver import Library
from tilework.runtime import DeviceRegistry
library, registry = Library(), DeviceRegistry.instance()
assert all(hasattr(library.functions, name) for name in {[*(driver.NAMES | _QUERIES).values()]})
assert library.describe(2) == "out of memory (error 2)"
assert library.ask("hipRuntimeGetVersion") >= 60_000_000
assert registry.has_device("rocm") or "no AMD GPU" in registry.list_absent_backends()["rocm"]
"""
    # A build from conda-forge needs its own C++ library, before NumPy loads the system's.
    environment = os.environ | {"LD_LIBRARY_PATH": str(settings.rocm_folder() / "lib")}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=60)


def test_without_rocm_the_reason_says_what_to_install(monkeypatch, tmp_path, registry):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(tw.DeviceError, match=r"libamdhip64.*Install ROCm 6"):
        registry.get_device("rocm")


def test_a_damaged_library_is_named(monkeypatch, tmp_path, registry):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libamdhip64.so.6").write_text("nonsense")
    assert "libamdhip64.so cannot be loaded" in registry.list_absent_backends()["rocm"]


def test_a_runtime_without_a_gpu_says_what_to_check(runtime, registry):
    runtime.gpus = []
    assert "/dev/kfd" in registry.list_absent_backends()["rocm"]


def test_an_old_runtime_is_refused(runtime, registry):
    del runtime.library.hipGetDevicePropertiesR0600
    assert "older than ROCm 6" in registry.list_absent_backends()["rocm"]


def test_a_gpu_that_the_compiler_does_not_know_is_refused_alone(runtime, registry):
    runtime.gpus = [replace(RX_7900, name="gfx9999"), MI210]
    with pytest.raises(tw.DeviceError, match="cannot compile for 'gfx9999'"):
        registry.get_device("rocm:0")
    assert registry.get_device("rocm:1").properties.features == ("gfx90a", "wave64")


def test_only_like_gpus_share_a_target(runtime, registry):
    runtime.gpus = [MI210, RX_7900, MI210]
    first, other, like = (registry.get_device(id) for id in registry.list_device_ids())
    assert [each.target.value for each in (first, other, like)] == ["ROCM", "ROCM_1", "ROCM"]
    assert TileTargetRegistry.instance().get("ROCM_Offload") is first.target
    assert first.identity == like.identity != other.identity
    assert other.properties == DeviceProperties("Mock GPU", 64 << 30, 48, ("gfx1100", "wave32"))


@pytest.mark.parametrize("gpu", [MI210, RX_7900], ids=name_of)
def test_reductions_shuffle_across_a_whole_wavefront(runtime, registry, gpu):
    runtime.gpus, x = [gpu], normal(3, 1000)
    rocm = registry.get_device("rocm")
    total, place = run(rocm, lambda x: (tw.sum(x, axis=1), tw.argmax(x, axis=1)), x)
    assert_close(total, x.astype(np.float64).sum(1), np.abs(x).sum(1))
    np.testing.assert_array_equal(place, x.argmax(1))
    function, *_ = runtime.functions.values()
    effects = [each for each in loops.walk(function.body) if isinstance(each, loops.Effect)]
    distances = [each.operands[1].value for each in effects if each.name == "exchange"]
    assert max(distances) == gpu.wavefront // 2
    assert "__shfl_xor(" in rocm.listings(function)["source"]


@pytest.mark.parametrize("gpu", [MI210, RX_7900], ids=name_of)
def test_one_program_serves_thin_and_wide_products(runtime, registry, gpu):
    runtime.gpus, weight = [gpu], normal(9, 300, seed=1)
    for x in (normal(1, 300), normal(6, 300)):
        y = run(registry.get_device("rocm"), tw.nn.linear, x, weight, symbolic={0: {0: "rows"}})
        assert_close(y, x.astype(np.float64) @ weight.T, np.abs(x) @ np.abs(weight).T)
    # Shared memory is declared in the kernel, and a launch's would come on top of it.
    assert [launch.shared_bytes for launch in runtime.launches] == [0, 0]


def test_every_thread_chooses_the_device_for_its_calls(runtime, registry):
    rocm, shifted = registry.get_device("rocm"), tw.jit(lambda x: x - tw.max(x))

    def work(seed):
        x = normal(4, 8, seed=seed)
        assert_close(shifted(tw.asarray(x, device=rocm)).numpy(), x - x.max())

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(9)))


def test_running_out_of_memory_leaves_the_device_usable(runtime, registry):
    rocm = registry.get_device("rocm")
    with pytest.raises(tw.OutOfMemoryError, match="Cannot allocate"):
        rocm.device_memory.allocate(2 * runtime.capacity)
    assert run(rocm, lambda x: x + x, np.float32([1, 2])).tolist() == [2, 4]


def test_a_kernels_fault_is_a_device_error(runtime, registry):
    rocm, runtime.failure = registry.get_device("rocm"), ILLEGAL_ADDRESS
    with pytest.raises(tw.DeviceError, match=r"hipStreamSynchronize.*illegal memory access"):
        rocm.context.synchronize()
