import copy
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilework.dtypes import DType
from tilework.errors import DeviceError, DTypeError, RegistryError
from tilework.runtime import (
    ConstructionKey,
    Device,
    DeviceId,
    DeviceRegistry,
    DeviceType,
    get_device,
)


class Idle(Device):
    """A device that runs nothing."""

    target = identity = emit = listings = load = None


def factory(name, before=lambda: None):
    def build(key):
        before()
        return Idle(key, DeviceId.parse(name))

    return build


@pytest.fixture
def registry():
    return DeviceRegistry()


def test_ids_ignore_case_and_default_to_index_zero():
    assert DeviceId.parse("CUDA:1") == DeviceId(DeviceType.CUDA, 1)
    assert DeviceId.parse("ROCm") == DeviceId(DeviceType.ROCM, 0)
    assert DeviceId.parse("npu:2") == DeviceId(DeviceType("NPU"), 2)
    assert str(DeviceId.parse("WebGPU")) == "webgpu:0"


@pytest.mark.parametrize("text", ["", "cuda:", "cuda:-1", "cuda:one", ":0", "cuda:0:0"])
def test_a_malformed_id_is_an_error_except_in_a_query(registry, text):
    with pytest.raises(DeviceError, match="not a device name"):
        DeviceId.parse(text)
    assert not registry.has_device(text)
    assert registry.get_device_count(text) == 0


def test_queries_keep_registration_order_and_build_nothing(registry):
    names = ["cuda:1", "npu:0", "cuda:0"]
    for name in names:
        registry.register_device(name, lambda key: pytest.fail("a query built a device"))
    assert list(map(str, registry.list_device_ids())) == names
    assert registry.list_device_types() == [DeviceType.CUDA, DeviceType("npu")]
    assert registry.get_device_count(DeviceType.CUDA) == 2
    assert registry.has_device("CUDA")
    assert not registry.has_device("cuda:2")
    assert registry.has_device_type(DeviceType("npu"))
    assert not registry.has_device_type(DeviceType.METAL)


def test_an_id_is_registered_once(registry):
    registry.register_device("cuda", factory("cuda"))
    with pytest.raises(RegistryError, match="already registered"):
        registry.register_device(DeviceId(DeviceType.CUDA), factory("cuda"))


def test_an_unknown_device_is_an_error_that_lists_the_known_ones(registry):
    registry.register_device("cuda", factory("cuda"))
    with pytest.raises(DeviceError, match=r"cuda:1.*cuda:0"):
        registry.get_device("cuda:1")


def test_a_device_is_built_once_however_many_threads_ask(registry):
    builds = []
    start = threading.Barrier(8)

    def slowly():
        builds.append(1)
        threading.Event().wait(0.05)

    def ask(_):
        start.wait()
        return registry.get_device("cuda")

    registry.register_device("cuda", factory("cuda", slowly))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ask, range(8)))) == 1
    assert len(builds) == 1


def test_a_failed_creation_is_not_cached(registry):
    faults = [OSError("no driver")]

    def fail_once():
        if faults:
            raise faults.pop()

    registry.register_device("cuda", factory("cuda", fail_once))
    with pytest.raises(DeviceError, match=r"cuda:0.*no driver"):
        registry.get_device("cuda")
    assert registry.get_device("cuda").id == DeviceId(DeviceType.CUDA)


def test_a_factory_may_call_the_registry(registry):
    def use_a_sibling():
        registry.register_device("cuda:1", factory("cuda:1"))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(registry.get_device, "cuda:1").result(timeout=30)

    registry.register_device("cuda:0", factory("cuda:0", use_a_sibling))
    registry.get_device("cuda:0")
    assert registry.get_device_count("cuda") == 2


def test_a_factory_must_build_its_own_device_and_not_ask_for_it(registry):
    registry.register_device("cuda:0", factory("cuda:1"))
    registry.register_device("metal", lambda key: registry.get_device("metal"))
    with pytest.raises(DeviceError, match="not that device"):
        registry.get_device("cuda:0")
    with pytest.raises(DeviceError, match="device that it is building"):
        registry.get_device("metal")


def test_only_the_registry_builds_devices():
    with pytest.raises(DeviceError):
        ConstructionKey()
    with pytest.raises(DeviceError):
        Idle(object(), DeviceId(DeviceType.CPU))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_the_registry_cannot_be_copied(registry, duplicate):
    with pytest.raises(RegistryError):
        duplicate(registry)


def test_a_device_gives_its_properties_context_and_memory(registry):
    registry.register_device("npu", factory("npu"))
    device = registry.get_device("npu")
    assert device.properties.memory_bytes > 0
    assert device.properties.compute_units > 0
    assert (device.context.device, device.context.device_type) == (device, DeviceType("npu"))
    assert device.device_memory.allocate(8, DType.BF16).nbytes == 8
    assert device.pinned_memory.allocate(8, DType.BF16).nbytes == 8
    with pytest.raises(DTypeError):
        device.host_memory.allocate(8, DType.BF16)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_while_another_thread_builds_can_build_too(registry):
    parent, entered, forked = os.getpid(), threading.Event(), threading.Event()

    def linger_in_the_parent():
        if os.getpid() == parent:
            entered.set()
            forked.wait()

    registry.register_device("npu", factory("npu", linger_in_the_parent))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(registry.get_device, "npu")
        entered.wait()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                registry.get_device("npu")
                os._exit(0)
            finally:
                os._exit(1)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_the_default_device_is_the_cpu_of_the_shared_registry():
    cpu = DeviceRegistry.instance().get_device("cpu")
    assert get_device() is get_device("CPU:0") is get_device(cpu.id) is get_device(cpu) is cpu


def test_the_environment_chooses_the_default_device(monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "cpu:99")
    with pytest.raises(DeviceError, match=r"TILEWORK_DEVICE is 'cpu:99'.*no device cpu:99"):
        get_device()
    assert str(get_device("cpu")) == "cpu:0"


def add_backend(registry, type, count=1, before=lambda: None):
    def discover():
        before()
        for index in range(count):
            registry.register_device(f"{type}:{index}", factory(f"{type}:{index}"))

    registry.register_backend(type, [DeviceType(type)], discover)


def test_a_back_end_is_discovered_once_and_only_when_asked_about(registry):
    runs, start = [], threading.Barrier(8)

    def slowly():
        runs.append(1)
        threading.Event().wait(0.05)

    def count(_):
        start.wait()
        return registry.get_device_count("CUDA")

    add_backend(registry, "cuda", 2, slowly)
    registry.register_device("npu", factory("npu"))
    registry.get_device("npu")
    assert not registry.has_device_type("metal")
    assert not runs
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(count, range(8))) == {2}
    assert registry.get_device("cuda:1").id.index == 1
    assert len(runs) == 1


def test_ids_list_in_one_order_whichever_back_end_is_discovered_first(registry):
    add_backend(registry, "cuda", 2)
    registry.register_device("npu", factory("npu"))
    add_backend(registry, "opencl")
    assert registry.has_device("opencl")
    assert list(map(str, registry.list_device_ids())) == ["cuda:0", "cuda:1", "npu:0", "opencl:0"]


def test_discovery_may_call_the_registry(registry):
    add_backend(registry, "cuda", before=registry.list_device_ids)
    add_backend(registry, "rocm", before=lambda: registry.has_device("cuda"))
    assert registry.list_device_types() == [DeviceType.CUDA, DeviceType.ROCM]
    with pytest.raises(RegistryError, match="already registered"):
        add_backend(registry, "cuda")


def raising(*faults):
    """Raises each fault in turn, and then returns."""
    left = list(faults)

    def call():
        if left:
            raise left.pop(0)

    return call


def test_an_absent_back_end_gives_its_reason_and_fails_no_query(registry):
    add_backend(registry, "cuda", before=raising(DeviceError("No driver. Install one.")))
    add_backend(registry, "rocm", before=raising(OSError("bad library")))
    add_backend(registry, "metal", count=0)
    add_backend(registry, "opencl")
    assert not registry.has_device("cuda")
    assert registry.get_device_count("rocm") == 0
    absent = registry.list_absent_backends()
    assert list(absent) == ["cuda", "rocm", "metal"]
    assert "OSError: bad library" in absent["rocm"]
    assert "found no device" in absent["metal"]
    with pytest.raises(DeviceError, match=r"no device cuda:0.*No driver\. Install one\."):
        registry.get_device("cuda")


def test_an_interrupted_discovery_starts_again(registry):
    interrupt = raising(KeyboardInterrupt())

    def discover():
        registry.register_device("cuda:0", factory("cuda:0"))
        interrupt()
        registry.register_device("cuda:1", factory("cuda:1"))

    registry.register_backend("cuda", ["cuda"], discover)
    with pytest.raises(KeyboardInterrupt):
        registry.has_device("cuda")
    assert registry.get_device_count("cuda") == 2
